"""A `datasets` table of sentences, a real tokenizer and a tiny model."""

import datasets
import transformers

from tests.integrations.programs.common import SAMPLES

TOKENIZER = "distilbert/distilbert-base-uncased"


def table_and_collator():
    """Each row's label is its number, and rows differ in length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    rows = [{"text": "a pinned batch " * (1 + row % 5), "label": row} for row in range(SAMPLES)]
    table = datasets.Dataset.from_list(rows).map(
        lambda row: tokenizer(row["text"], return_token_type_ids=False), remove_columns="text"
    )
    return table, transformers.DataCollatorWithPadding(tokenizer)


def tiny_model():
    transformers.set_seed(0)
    config = transformers.DistilBertConfig(
        dim=8, hidden_dim=8, n_layers=1, n_heads=1, num_labels=SAMPLES
    )
    return transformers.DistilBertForSequenceClassification(config)


def fingerprint(model):
    return model.classifier.weight.flatten().tolist()
