"""`[capture]`: sampling of real requests for `anvil eval`. Without this table, none is stored."""

from typing import Annotated

from attrs import frozen

from anvil.config.value_types import make_range_rule


@frozen(kw_only=True)
class CaptureConfig:
    sample_rate: Annotated[float, make_range_rule(0, 1)] = 0.05
    max_request_bytes: Annotated[int, make_range_rule(1024, 512 * 1024)] = 512 * 1024
    max_bytes: Annotated[int, make_range_rule(1024, 64 * 2**20)] = 32 * 2**20
