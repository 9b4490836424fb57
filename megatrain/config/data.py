"""The `data` section."""

from pydantic import NonNegativeInt, PositiveInt

from megatrain.config.section import Section


class DataConfig(Section):
    train: str | list[str] | None = None
    """One source or a list of them."""
    eval: str | list[str] | None = None
    """Sources to evaluate on."""
    seq_len: PositiveInt = 1024
    """Tokens in a pretraining row; the longest row in the other stages."""
    shuffle: bool = True
    """Read the data in a new seeded order each epoch."""
    isolate_documents: bool = True
    """Packed documents don't attend to each other."""
    max_bad_rows: NonNegativeInt = 0
    """Bad rows to skip and report before the run stops."""
