"""Give a tiny hybrid a random MTP head, and record what transformers' own head guesses with it."""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.modeling_layers import MtpModel

# The published names of a head's own tensors, by those of transformers.
NAMES = {
    "eh_proj.weight": "mtp.fc.weight",
    "e_proj.weight": "mtp.fc_embedding.weight",
    "h_proj.weight": "mtp.fc_hidden.weight",
    "enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "post_norm.weight": "mtp.norm.weight",
}
BLOCK = "mtp_block."


def new_head(model: PreTrainedModel, seed: int = 2) -> MtpModel:
    model = copy.deepcopy(model)
    # Transformers takes the kind of its norms from the last layer, which must therefore have attention.
    attention = next(kind for kind in model.config.layer_types if kind != "linear_attention")
    del model.model.layers[model.config.layer_types.index(attention) + 1 :]
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, [attention]
    head = MtpModel(model, 1).float().eval()
    generator = torch.Generator().manual_seed(seed)
    for values in head.layers.parameters():
        spread = 0.2 if values.dim() == 1 else values.shape[-1] ** -0.5
        values.copy_((torch.randn(values.shape, generator=generator) * spread).half())
    return head


def with_hidden(module: torch.nn.Module, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """A module's output, and what a head reads of it: the same, or any several streams before they are mixed."""
    if not hasattr(module, "hyper_connection_mixer"):
        output = run()
        return output, output
    streams = []
    with module.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])):
        return run(), streams[0]


def guesses(model: PreTrainedModel, head: MtpModel, tokens: torch.Tensor, count: int = 2) -> torch.Tensor:
    """The logits of so many guesses after the tokens. Each follows the likeliest of the one before."""
    ids = tokens[None, 1:].long()
    _, hidden = with_hidden(model.model, lambda: model.model(tokens[None, :-1].long()).last_hidden_state)
    rows = []
    for _ in range(count):
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        output, own = with_hidden(head.layers[0], partial(head.forward_layer, 0, hidden, positions, None, ids))
        rows.append(head.shared_head(output)[0, -1])
        ids, hidden = torch.cat([ids, rows[-1].argmax().view(1, 1)], 1), torch.cat([hidden, own[:, -1:]], 1)
    return torch.stack(rows)


def published(head: MtpModel) -> dict[str, torch.Tensor]:
    """Published heads keep each expert's matrices apart."""
    tensors = {}
    for name, values in head.layers[0].state_dict().items():
        stem, _, kind = NAMES.get(name, "mtp." + name.replace(BLOCK, "layers.0.")).rpartition(".")
        if not stem.endswith(".experts"):
            tensors[f"{stem}.{kind}"] = values
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrices in enumerate(values):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                tensors[f"{stem}.{expert}.{part}.weight"] = matrix
    return {name: values.half().contiguous() for name, values in tensors.items()}


def add_head(folder: Path, head: MtpModel) -> None:
    """Transformers saves none."""
    save_file(load_file(folder / "model.safetensors") | published(head), folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    settings.get("text_config", settings)["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
