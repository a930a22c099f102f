"""Decides the scale of each module of a LoRA, which is alpha over the rank, from everything that states it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable

from splitreel.checkpoints.lora.files import PEFT_CONFIG, STANDARD_NAMES, LoraFile
from splitreel.checkpoints.lora.keys import LoraTensor
from splitreel.checkpoints.lora.patterns import match_patterns
from splitreel.checkpoints.lora.settings import Setting, Settings, find_settings
from splitreel.schema import unique_keys

Modules = dict[str, dict[str, LoraTensor]]
# PEFT subtracts these adapters' first values from the base model, so they fit only that changed model.
CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)
TOLERANCE = 2**-7  # An alpha tensor may have been rounded to bfloat16.


def read_scales(file: LoraFile, header: dict[str, str], modules: Modules) -> dict[str, float]:
    """Takes the modules that have both matrices. Raises ValueError where the statements leave a scale in doubt."""
    keys = [parts["down"].key for parts in modules.values()]
    peft_keys = any(".lora_A" in key for key in keys)
    if peft_keys and header.get("ss_network_module", "").endswith("lora_wan"):
        # musubi-tuner's convert_lora.py renames the matrices, multiplies them by the scale, and keeps the old header.
        header = {name: value for name, value in header.items() if not name.startswith("ss_")}
    settings, config = find_settings(header, "its header"), _read_config(file)
    # An adapter_config.json in a folder of several LoRAs may belong to another one. It is used if PEFT or diffusers
    # wrote this file, or if this file has PEFT's keys and is alone.
    others = {path.name for path in file.neighbours()}
    standard = file.path.name in STANDARD_NAMES or any(key.startswith("base_model.") for key in keys)
    owns_config = standard or (peft_keys and not others and not file.on_hub)
    if owns_config:
        for kind, found in config.items():
            settings[kind] += found
    scales = _scales(_for_transformer(settings, keys, file.transformer), modules)

    states_alpha = settings["alpha"] or any("alpha" in parts for parts in modules.values())
    config_may_apply = peft_keys and others.isdisjoint(STANDARD_NAMES) and _fits_ranks(config, modules)
    if config_may_apply and not owns_config and not states_alpha and _scales(config, modules) != scales:
        raise ValueError(
            f"the {PEFT_CONFIG} beside it would change its scale, and may be another LoRA's: "
            "put the LoRA in a folder of its own, with that file if it belongs to it"
        )
    return scales


def _read_config(file: LoraFile) -> Settings:
    if file.peft_config is None:
        return defaultdict(list)
    try:
        config = json.loads(file.peft_config.read_bytes(), object_pairs_hook=unique_keys)
    except ValueError as error:
        raise ValueError(f"the {PEFT_CONFIG} beside it cannot be read: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"the {PEFT_CONFIG} beside it is not a JSON object")
    return find_settings(config, PEFT_CONFIG)


def _for_transformer(settings: Settings, keys: list[str], transformer: str) -> Settings:
    """diffusers can describe both of Wan2.2's transformers in one header. The keys' prefix says which is meant."""

    def section(text: str) -> str | None:
        match = re.search(r"\btransformer(_2)?(?=\.)", text)
        return match[0] if match else None

    own = next(filter(None, map(section, keys)), transformer)
    if not any(section(each.place) == own for found in settings.values() for each in found):
        return settings
    kept = {kind: [each for each in found if section(each.place) in (own, None)] for kind, found in settings.items()}
    return defaultdict(list, kept)


def _scales(settings: Settings, modules: Modules) -> dict[str, float]:
    for place, value in settings["init"]:
        if CHANGES_THE_BASE.match(str(value)):
            raise ValueError(f"{place} is {value!a}, which changes the base model: have PEFT save it as a plain LoRA")
    stabilised = bool(_agreed(settings["rslora"], _flag))
    stated = _stated_alphas(settings, modules)
    scales, contradictions = {}, []
    for module, parts in modules.items():
        rank = len(parts["down"].tensor)
        divisor = math.sqrt(rank) if stabilised else rank
        if "alpha" not in parts:
            scales[module] = (_agreed(stated[module], _number) or rank) / divisor
            continue
        own = _own_alpha(parts["alpha"])
        scales[module] = own / rank
        # Kohya's tools write each module's true alpha, and leave the header as it was when they resize or merge.
        alpha = _agreed([each for each in stated[module] if not each.by_kohya], _number)
        if alpha is None:
            continue
        # For rsLoRA, a converter writes either alpha itself, or the value that gives the same scale over the rank.
        if any(math.isclose(own, form, rel_tol=TOLERANCE) for form in (alpha, alpha * rank / divisor)):
            scales[module] = alpha / divisor
        else:
            contradictions.append(f"its key {parts['alpha'].key!a} is {own:g}, and {_quoted(stated[module][0])}")
    # Some modules may differ from the stated default. If all of them do, the file contradicts itself.
    if contradictions and (stabilised or len(contradictions) == len(modules)):
        raise ValueError(f"it states two alphas: {contradictions[0]}")

    if any("alpha" not in parts for parts in modules.values()):
        if settings["unreadable"] and not settings["alpha"]:
            raise ValueError(f"{settings['unreadable'][0].place} mentions an alpha, but is not a JSON object")
        if settings["alpha"] and not _fits_ranks(settings, modules):
            raise ValueError(f"{_quoted(settings['rank'][0])}, and no matrix has that rank, so its alpha is in doubt")
    return scales


def _stated_alphas(settings: Settings, modules: Modules) -> dict[str, list[Setting]]:
    """Gives each module the patterns that match it, or else the defaults."""
    names = {module: parts["down"].names for module, parts in modules.items()}
    matched = defaultdict(list)
    for place, patterns in settings["alpha_pattern"]:
        if not isinstance(patterns, dict):
            raise ValueError(f"{place} is not a JSON object")
        for module, value in match_patterns(patterns, names).items():
            matched[module].append(Setting(place, value))
    return {module: matched[module] or settings["alpha"] for module in modules}


def _fits_ranks(settings: Settings, modules: Modules) -> bool:
    """Says whether some matrix has the stated rank. If none has, the settings are another file's, or outdated."""
    stated = {int(value) for _, value in settings["rank"] if str(value).isdecimal()}
    ranks = {len(parts["down"].tensor) for parts in modules.values()}
    return not stated or bool(settings["rank_pattern"]) or not stated.isdisjoint(ranks)


def _own_alpha(part: LoraTensor) -> float:
    values = part.tensor.flatten()[:2].tolist()
    # Kohya reads an alpha of 0 as the rank, and ComfyUI as 0.
    if len(values) != 1 or type(values[0]) not in (int, float) or not math.isfinite(values[0]) or values[0] == 0:
        found = f"it is {values[0]}" if len(values) == 1 else f"it has shape {list(part.tensor.shape)}"
        raise ValueError(f"its key {part.key!a} must be one finite number other than 0, and {found}")
    return float(values[0])


def _agreed(settings: list[Setting], read: Callable[[Setting], float]) -> float | None:
    """Gives the value that all these settings state, or None if there are none."""
    for other in settings[1:]:
        if read(other) != read(settings[0]):
            raise ValueError(f"it states two scales: {_quoted(settings[0])}, and {_quoted(other)}")
    return read(settings[0]) if settings else None


def _number(setting: Setting) -> float:
    try:
        number = float(str(setting.value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{_quoted(setting)}, and an alpha must be a number above 0")
    return number


def _flag(setting: Setting) -> bool:
    text = str(setting.value).lower()
    if text not in ("true", "1", "false", "0"):
        raise ValueError(f"{_quoted(setting)}, and must be true or false")
    return text in ("true", "1")


def _quoted(setting: Setting) -> str:
    return f"{setting.place} is {setting.value!a:.80}"
