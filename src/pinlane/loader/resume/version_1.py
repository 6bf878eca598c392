"""States of format version 1. They have no checksums, so their content is checked instead."""

from collections.abc import Callable, Mapping
from typing import Any

from pinlane.loader.replay import randomness

_CONFIG = {
    *("kind of data set", "len(dataset)", "batch_size", "drop_last", "sampler", "batch_sampler"),
    *("num_workers", "persistent_workers", "in_order", "track_rng", "world size"),
}
_OF_SAMPLER = {"sampler", "iterator", "inner iterator", "exhausted"}
_OF_DATASET = {"dataset", "iterator", "exhausted", "rng"}


def damaged_keys(state: Mapping[str, Any]) -> list[str]:
    """The keys whose values are malformed; if there are none, those that contradict each other."""
    checks: dict[str, Callable[[Any], object]] = {
        "config": _is_config,
        "rank": _are_counts,
        "yielded": _are_counts,
        "next_worker": _are_counts,
        "begun": lambda begun: type(begun) is bool,
        "base_seed": lambda seed: seed is None or (_are_counts(seed) and seed < 2**63),
        "sampler_epochs": lambda epochs: type(epochs) is list and set(map(type, epochs)) <= {int},
        "ahead": lambda ahead: type(ahead) is list and _are_counts(*ahead),
        "at_iter": randomness.is_valid,
        "at_first_pull": lambda rng: rng is None or randomness.is_valid(rng),
        "rng": lambda rng: rng is None or randomness.is_valid(rng),
        "sampler": _is_sampler,
        "streams": lambda streams: type(streams) is list and all(map(_is_stream, streams)),
    }
    malformed = [name for name, check in checks.items() if not _passes(check, state, name)]
    return malformed or _contradictions(state)


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """The fields of the present version that mean the same."""
    config = state["config"]
    sampler = state["sampler"]
    size = config["batch_size"] if type(config["batch_size"]) is int else 1
    sampler["samples"] = sampler["position"] * size
    for worker in state["streams"]:
        for part in filter(None, (worker["start"], worker["now"])):
            if "rng" in part:
                part["rng"] = randomness.as_text(part["rng"])
    fields = {
        name: state[name]
        for name in ("config", "rank", "yielded", "next_worker", "ahead", "sampler", "streams")
    }
    fields |= {name: state[name] for name in ("begun", "base_seed", "sampler_epochs")}
    fields |= {n: randomness.as_text(state[n]) for n in ("at_iter", "at_first_pull", "rng")}
    fields |= dict.fromkeys(("skipped", "epoch", "sampler_epoch", "salt", "offset"), 0)
    return fields | {
        "shard": None,
        "seed": None,
        "epoch_was_set": False,
        "epoch_starts": [],
        "with_workers": config["num_workers"] > 0,
        "old_checksum": True,
    }


def _contradictions(state: Mapping[str, Any]) -> list[str]:
    config = state["config"]
    position = state["sampler"]["position"]
    copies = max(config["num_workers"], 1)
    batches = sum(w["batches"] for w in state["streams"])
    drawn = position + len(state["ahead"])
    # The end of a worker's stream takes a draw that gives no batch.
    is_map = config["kind of data set"] == "map"
    agreements = {
        ("streams", "config"): len(state["streams"]) == copies,
        ("streams", "sampler", "ahead"): batches == drawn if is_map else batches <= drawn,
        ("streams", "config", "ended"): not (is_map and any(w["ended"] for w in state["streams"])),
        ("ahead", "sampler"): all(place > position for place in state["ahead"]),
        ("yielded", "streams"): state["yielded"] <= batches,
        ("next_worker", "config"): state["next_worker"] <= copies,
        ("begun", "sampler"): state["begun"] or not drawn,
        ("rank", "config"): state["rank"] < config["world size"],
        ("base_seed", "config"): state["base_seed"] is None or config["persistent_workers"],
    }
    names = (name for names, agree in agreements.items() if not agree for name in names)
    return list(dict.fromkeys(names))


def _passes(check: Callable[[Any], object], state: Mapping[str, Any], name: str) -> bool:
    try:
        return bool(check(state[name]))
    except (AttributeError, KeyError, TypeError):
        return False


def _are_counts(*values: Any) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


def _is_config(config: Any) -> bool:
    """Checks the settings that may change. The others must equal the loader's own."""
    return (
        config.keys() == _CONFIG
        and _are_counts(config["num_workers"], config["world size"], config["batch_size"] or 0)
        and type(config["persistent_workers"]) is bool
    )


def _is_sampler(sampler: Any) -> bool:
    own = sampler["state"]
    return (
        len(sampler) == 3
        and _are_counts(sampler["position"], sampler["checksum"])
        and (own is None or (bool(own) and own.keys() <= _OF_SAMPLER))
    )


def _is_stream(worker: Any) -> bool:
    parts = [part for part in (worker["start"], worker["now"]) if part is not None]
    return (
        len(worker) == 4
        and _are_counts(worker["batches"])
        and type(worker["ended"]) is bool
        and all(part.keys() <= _OF_DATASET for part in parts)
        and all(randomness.is_valid(part["rng"]) for part in parts if "rng" in part)
    )
