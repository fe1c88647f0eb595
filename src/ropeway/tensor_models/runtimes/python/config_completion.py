"""The object that a model's `auto_complete_config` is handed."""

from typing import Any


class ModelConfig:
    """What `auto_complete_config` gets. It may add to `config.pbtxt`, but not contradict it."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if self._config["max_batch_size"] > max_batch_size:
            raise ValueError(
                f"the configuration has max_batch_size {self._config['max_batch_size']}, but "
                f"auto_complete_config allows only {max_batch_size}"
            )
        self._config["max_batch_size"] = self._config["max_batch_size"] or max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("set_dynamic_batching contradicts the configured sequence_batching")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, policy: dict[str, bool]) -> None:
        if self._config.setdefault("model_transaction_policy", policy) != policy:
            raise ValueError(f"{policy} contradicts the configured model_transaction_policy")

    def add_input(self, tensor: dict[str, Any]) -> None:
        self._add("input", tensor)

    def add_output(self, tensor: dict[str, Any]) -> None:
        self._add("output", tensor)

    def _add(self, kind: str, tensor: dict[str, Any]) -> None:
        declared = next((t for t in self._config[kind] if t["name"] == tensor["name"]), None)
        if declared is None:
            self._config[kind].append(tensor)
            return
        for field in ("data_type", "dims"):
            if declared[field] not in (tensor[field], "TYPE_INVALID", []):
                raise ValueError(
                    f"{kind} '{tensor['name']}' has {field} {declared[field]} in the "
                    f"configuration, but {tensor[field]} in auto_complete_config"
                )
        declared.update(tensor)
