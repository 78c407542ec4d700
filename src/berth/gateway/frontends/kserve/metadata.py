"""How KServe identifies a model, and describes its inputs and outputs."""

from collections.abc import Mapping
from typing import NamedTuple

from berth.utils.validation import Json

MODEL_VERSION = "1"  # every model has this one version


class ModelId(NamedTuple):
    """A model as a request names it. The version may be empty."""

    name: str
    version: str = ""


class TensorSpec(NamedTuple):
    """The type of an input or output, and the number of values in each row; -1 is any number."""

    datatype: str
    row_size: int = 1


class ModelSignature(NamedTuple):
    """The tensors of one kind of model. Only the first input is required."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    max_batch_size: int = 1

    def to_metadata(self, model_name: str) -> Json:
        """Describe the model as KServe's model metadata."""
        inputs, outputs = (
            [{"name": n, "datatype": s.datatype, "shape": [-1, s.row_size]} for n, s in specs]
            for specs in (self.inputs.items(), self.outputs.items())
        )
        header = {"name": model_name, "versions": [MODEL_VERSION], "platform": "berth"}
        return header | {"inputs": inputs, "outputs": outputs}

    def to_config(self, model_name: str) -> Json:
        """Describe the model as Triton's model configuration."""

        def describe(name: str, spec: TensorSpec) -> Json:
            data_type = "TYPE_" + spec.datatype.replace("BYTES", "STRING")
            return {"name": name, "data_type": data_type, "dims": [spec.row_size]}

        required = next(iter(self.inputs))
        inputs = [describe(n, s) | {"optional": n != required} for n, s in self.inputs.items()]
        outputs = [describe(*item) for item in self.outputs.items()]
        header = {"name": model_name, "platform": "berth", "backend": "berth"}
        return header | {"max_batch_size": self.max_batch_size, "input": inputs, "output": outputs}
