"""LangFlow's released `model.safetensors`: the baseline, R1, with a codebook of radius sqrt(width)."""

from torch import Tensor

from dit.models.langdit_config import LangDiTConfig
from dit.weights.renaming import rename

MARK = "backbone.vocab_embed.embedding"
_LENGTH = 1024  # the file does not hold it
_ROTARY = "backbone.rotary_emb.inv_freq"
_OUR_NAMES = {
    "backbone.": "",
    "vocab_embed.embedding": "embedding",
    "self_cond_proj": "input.mix",
    "sigma_map.mlp.0": "time_embedding.up",
    "sigma_map.mlp.2": "time_embedding.out",
    "norm1": "attention_norm",
    "norm2": "mlp_norm",
    "attn_qkv": "attention.qkv",
    "attn_out": "attention.out",
    "mlp.0": "mlp.up",
    "mlp.2": "mlp.down",
    "adaLN_modulation": "modulation",
    "output_layer.norm_final": "head.norm",
    "output_layer.linear": "head.out",
    "output_layer": "head",
    "proposal.loc": "schedule.location",
    "proposal": "schedule",
}


def convert(state: dict[str, Tensor]) -> tuple[LangDiTConfig, dict[str, Tensor]]:
    """The model's shape, read off the tensors, and the weights under our names."""
    vocabulary, width = state[MARK].shape
    config = LangDiTConfig(
        formulation="langflow",
        vocabulary=vocabulary,
        length=_LENGTH,
        depth=sum(name.endswith("attn_qkv.weight") for name in state),
        width=width,
        heads=width // (2 * len(state[_ROTARY])),
        code_width=width,
        radius=width**0.5,
        narrow_condition_width=len(state["backbone.sigma_map.mlp.0.bias"]),
    )
    own = {name: x for name, x in state.items() if name.startswith(("backbone.", "proposal.")) and name != _ROTARY}
    return config, {rename(name, _OUR_NAMES): tensor for name, tensor in own.items()}
