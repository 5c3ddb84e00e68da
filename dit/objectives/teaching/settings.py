from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from dit.settings import Settings


class AlignmentSettings(Settings):
    alignment_depths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = None
    """Align the tokens with the teacher's after this many blocks. Default: a third of the depth, up to 8."""
    alignment_weight: NonNegativeFloat = 0.5
    """The factor on the mean negative cosine. 0 turns alignment off."""
    projector_width: PositiveInt = 2048
    """The hidden width of the MLP that maps tokens to the teacher's features."""


class ClassTokenSettings(Settings):
    class_token_weight: PositiveFloat = 0.03
    """The factor on the squared error of the class token's velocity."""
