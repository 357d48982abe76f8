"""A model's config.json."""

from typing import Any

from lorabay.errors import StartError


class Config:
    """Null counts as absent, except that it overrides a family's default."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    @staticmethod
    def of_text_model(fields: dict[str, Any]) -> "Config":
        """A model that also has vision keeps most fields in `text_config`."""
        outer = {key: value for key, value in fields.items() if value is not None}
        return Config(fields | (fields.get("text_config") or {}) | outer)

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config(defaults | self.fields)

    def changed(self, **fields: Any) -> "Config":
        return Config(self.fields | fields)

    def get(self, key: str, default: Any = None) -> Any:
        return default if (value := self.fields.get(key)) is None else value

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise StartError(f"the model's config.json has no {key}")
        return value

    def require(self, key: str, *supported: Any) -> Any:
        """Refuses a feature that is not implemented. The first supported value is the default."""
        value = self.get(key, supported[0])
        if value not in supported:
            raise StartError(f"{key} = {value!r} in the model's config.json is not supported")
        return value
