"""The settings for reading and caching images."""

from typing import Annotated

from pydantic import Field

from ..core.errors import ConfigError
from ..core.settings.model import FilePath, Positive, setting, settings_model


@settings_model
class ImageSettings:
    cache_dir: FilePath | None = setting(
        None, "A directory that caches decoded images for this run and later ones."
    )
    cache_limit_gb: Positive | None = setting(None, "The maximum size of `cache_dir`.")
    memory_limit_gb: Annotated[float, Field(ge=0, le=1e6)] | None = setting(
        None,
        "The maximum size of the in-memory image cache; 0 disables it. By default 2, or "
        "a tenth of the machine's or container's memory if that is less.",
    )
    white_level: Annotated[float, Field(ge=1e-9, le=1e12)] | None = setting(
        None,
        "The value that is white in 16-bit and float images, such as 4095 for a 12-bit camera. "
        "By default it is estimated from the images.",
    )

    def __post_init__(self) -> None:
        if self.cache_limit_gb is not None and self.cache_dir is None:
            raise ConfigError("cache_limit_gb requires a cache_dir; set that too")
