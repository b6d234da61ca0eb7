"""What the sections of a config have in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An unknown key is an error, a number may stand for text, and a field's docstring is its key's help."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )
