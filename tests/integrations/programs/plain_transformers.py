"""An ordinary Transformers script: masked language modelling, with random masks from workers."""

import datasets
import transformers

if __name__ == "__main__":
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    rows = [{"text": f"batch {row} is ready for the device " * (3 + row % 4)} for row in range(24)]
    table = datasets.Dataset.from_list(rows).map(
        lambda row: tokenizer(row["text"], return_token_type_ids=False), remove_columns="text"
    )
    config = transformers.DistilBertConfig(dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=8,
        gradient_accumulation_steps=2,
        dataloader_num_workers=2,
        learning_rate=0.01,
        eval_strategy="epoch",
        save_strategy="no",
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.DistilBertForMaskedLM(config),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer),
        train_dataset=table,
        eval_dataset=table,
    )
    trainer.train()
    for entry in trainer.state.log_history[:-1]:
        print("loss", entry.get("loss", entry.get("eval_loss")))
