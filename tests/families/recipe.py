"""Make a tiny random model from a recipe, with its files laid out as the family's publisher lays them out."""

import copy
import importlib
import json
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from firmness import firm_tokens
from make import COMMON, Config, convert, fresh_folder, logits, randomised, save
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

Tensors = dict[str, torch.Tensor]
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
SLIDING, FULL = "sliding_attention", "full_attention"
UNTIED: Config = {**COMMON, "tie_word_embeddings": False}
# The sizes of a vision tower, which no test runs.
VISION: Config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@dataclass
class Recipe:
    # The text of config.json, but for `architectures`. It keeps the publisher's keys, which transformers would rename.
    config: Config
    # Changes a random tensor in place, given its name in transformers.
    adjust: Callable[[str, torch.Tensor], None] = lambda name, values: None
    # Changes the saved tensors in place, where the published ones are not what transformers saves.
    publish: Callable[[Tensors], None] = lambda tensors: None
    # Adds to the saved folder, given the model and the tokens.
    extend: Callable[[Path, PreTrainedModel, torch.Tensor], None] = lambda folder, model, tokens: None
    has_gguf: bool = True


def new_model(recipe: Recipe) -> PreTrainedModel:
    settings = AutoConfig.for_model(**copy.deepcopy(recipe.config))
    kind = AutoModelForImageTextToText if "text_config" in recipe.config else AutoModelForCausalLM
    model = randomised(kind.from_config(settings, **EAGER), 0)
    for name, values in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            values.normal_(0, 0.15)
        elif name.endswith("layer_scalar"):
            values.uniform_(0.5, 1.5)
    for name, values in model.state_dict().items():
        recipe.adjust(name, values)
        values.copy_(values.half())
    return model


def without_most_of_vision(tensors: Tensors) -> Tensors:
    """A multimodal checkpoint's text model, and one other tensor for a loader to pass over."""
    text = {name: values for name, values in tensors.items() if "language_model." in name or "lm_head" in name}
    other = min(name for name in tensors if "vision_tower" in name and tensors[name].dim() == 1)
    return text | {other: tensors[other]}


def write_folder(recipe: Recipe, model: PreTrainedModel, folder: Path) -> None:
    save(copy.deepcopy(model), folder)
    tensors = load_file(folder / "model.safetensors")
    if "text_config" in recipe.config:
        tensors = without_most_of_vision(tensors)
    recipe.publish(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"architectures": [type(model).__name__], **recipe.config}
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def convert_with_tiny_vocabulary(converter: dict[str, Any], model: PreTrainedModel, folder: Path) -> None:
    """Some families' converters read only their own kind of tokenizer, and every tiny model has GPT-2's kind."""
    family = importlib.import_module("conversion").get_model_class(type(model).__name__)
    with mock.patch.object(family, "set_vocab", family._set_vocab_gpt2):
        convert(converter, folder)


def make(converter: dict[str, Any], recipe: Recipe, folder: Path) -> None:
    model = new_model(recipe)
    tokens = firm_tokens(model)
    reference = {"logits": logits(model, tokens), "tokens": tokens}
    write_folder(recipe, model, folder)
    save_file(reference, folder / "reference.safetensors")
    recipe.extend(folder, model, tokens)
    # Transformers runs a quantised checkpoint only in bfloat16.
    if "quantization_config" not in recipe.config:
        loaded = type(model).from_pretrained(folder, dtype=torch.float32, **EAGER)
        torch.testing.assert_close(logits(loaded, tokens), reference["logits"])
    if recipe.has_gguf:
        convert_with_tiny_vocabulary(converter, model, folder)


def make_all(recipes: dict[str, Recipe], usage: str | None) -> None:
    """Makes the folders that the command line names after the converter, or else all of them."""
    if len(sys.argv) < 2:
        sys.exit(usage)
    converter_path, only = sys.argv[1], sys.argv[2:]
    torch.set_grad_enabled(False)
    sys.path.append(str(Path(converter_path).parent))
    converter = runpy.run_path(converter_path)
    for name, recipe in recipes.items():
        if not only or name in only:
            make(converter, recipe, fresh_folder(name))
