"""Finds what a LoRA's header and its adapter_config.json say about its scale, under the names that trainers use."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from splitreel.schema import unique_keys

# These match a setting's name in lower case with no punctuation, so `LoRA-Alpha` is `loraalpha`.
KINDS = {
    "alpha": re.compile(r".*(lora|network|adapter|peft)alpha|linearalpha"),
    "rank": re.compile(r".*(lorarank|loradim|networkdim|networkrank)|lorar"),
    "rslora": re.compile(r"(use|lorause|lora)?rslora|rankstabili[sz]ed"),
    "alpha_pattern": re.compile(r"(lora)?alphapattern|networkalphas"),
    "rank_pattern": re.compile(r"(lora)?rankpattern"),
    "init": re.compile(r"initloraweights"),
}
# These names mean other things elsewhere: an optimiser has an alpha too.
SHORT_NAMES = {"alpha": "alpha", "r": "rank", "rank": "rank"}
LORA_SECTION = re.compile(r"lora|adapter|network|peft|transformer", re.IGNORECASE)
# Settings of other networks, and records that may mention any word: tags, workflows, and the sources of a merge.
UNRELATED = re.compile(
    r"text_?encoder|(?<![a-z])(te\d?|vae|critic|conv)[._]|optimi[sz]er|tag_frequency|dataset|workflow|^prompt$|merge",
    re.IGNORECASE,
)
MODULE_ALPHA = re.compile(r"(.*blocks[._]\d.*)\.alpha")
LONGEST_NAME = 1000


class Setting(NamedTuple):
    """Holds one value that a header or a configuration states."""

    place: str  # Where it was found, for messages: "lora_config.lora_alpha in its header".
    value: Any

    @property
    def by_kohya(self) -> bool:
        return self.place.startswith("ss_")


Settings = defaultdict[str, list[Setting]]


def find_settings(section: dict[str, Any], source: str) -> Settings:
    """Sorts the settings of a header or a configuration by kind. JSON that is nested as text is read too."""
    settings: Settings = defaultdict(list)
    module_alphas = {}
    for kind, path, value in _walk(section, ""):
        if kind == "module_alpha":
            module_alphas[path.removesuffix(".alpha")] = value
        else:
            settings[kind].append(Setting(f"{ascii(path)[1:-1]} in {source}", value))
    if module_alphas:
        settings["alpha_pattern"].append(Setting(f"the modules' alphas in {source}", module_alphas))
    return settings


def _walk(section: dict[str, Any], parent: str) -> Iterator[tuple[str, str, Any]]:
    has_rank = not {"r", "rank", "dim"}.isdisjoint(section)
    for key, stored in section.items():
        path = f"{parent}.{key}" if parent else key
        if len(path) > LONGEST_NAME or UNRELATED.search(path):
            continue
        value = _parsed(stored)
        if value in (None, "", "None", {}):
            continue
        owner, _, name = path.rpartition(".")
        name = re.sub(r"[\W_]", "", name).lower()
        about_lora = not owner or has_rank or LORA_SECTION.search(owner.rpartition(".")[2])
        if not parent and MODULE_ALPHA.fullmatch(key):
            yield "module_alpha", path, value
        elif kind := next((kind for kind, pattern in KINDS.items() if pattern.fullmatch(name)), None):
            yield kind, path, value
        elif name in SHORT_NAMES and about_lora:
            yield SHORT_NAMES[name], path, value
        elif isinstance(value, dict):
            yield from _walk(value, path)
        elif re.search("config|args|metadata", name) and re.search("(lora|network)_alpha", str(value)):
            yield "unreadable", path, value


def _parsed(value: Any) -> Any:
    """A safetensors header holds only text, so trainers write numbers and whole configurations into it as JSON."""
    try:
        return json.loads(value, object_pairs_hook=unique_keys) if isinstance(value, str) else value
    except ValueError:
        return value
