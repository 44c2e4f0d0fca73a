"""One configurable decoder, and for each published family its settings and the names of its weights."""

from toolkit.models.config import DecoderConfig, LatentConfig
from toolkit.models.decoder import Decoder
from toolkit.models.pretrained import family_plan, from_config, from_pretrained

__all__ = ["Decoder", "DecoderConfig", "LatentConfig", "family_plan", "from_config", "from_pretrained"]


def __dir__() -> list[str]:
    return __all__
