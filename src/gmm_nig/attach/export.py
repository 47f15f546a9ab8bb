"""The model and its head as one module, for `torch.export`, and as a checked ONNX file."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..fitting import Pass
from ..prediction import Prediction, confident
from ..support.files import replacing
from .examples import Axes, Example
from .finding import wrappers
from .lowering import FAST, SAFE, Replacing
from .modes import evaluating
from .tap import Tap

if TYPE_CHECKING:
    from .handle import Handle

__all__ = ["Outputs", "WithUncertainty", "export_onnx"]

_OPSET = 17  # the newest of torch 2.4
_TOLERANCE = 2e-3
_STRAYS = 0.005  # the share of points at which rounding may decide a voxel, a label or a shortlist

Inputs = dict[str, Tensor]


class Outputs(NamedTuple):
    """What `as_module()` returns; see `Prediction`."""

    labels: Tensor
    confidence: Tensor
    entropy: Tensor
    novelty: Tensor


class WithUncertainty(nn.Module):
    """Takes the model's arguments, and returns labels, confidence, entropy and novelty."""

    def __init__(self, model: nn.Module, tap: Tap) -> None:
        super().__init__()
        self.model, self.tap = model, tap
        self.head = None if tap.in_model else tap.head

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        thread = self.tap.thread
        thread.observing = True
        try:
            self.model(*args, **kwargs)
            return self.read(self.tap.latest()[1])
        finally:
            thread.observing, thread.record = False, None

    def read(self, observed: Pass) -> Any:
        out = self.tap.predict(observed)
        # Copies, since torch 2.4 cannot export outputs that come straight from `no_grad`.
        return Outputs(
            *[t.clone() for t in (out.labels, out.confidence, out.entropy, out.novelty)]
        )


class _Graph(WithUncertainty):
    """From the example's tensors to the chosen outputs."""

    def __init__(self, uq: "Handle", example: Example, names: Sequence[str], threshold: Any):
        super().__init__(wrappers(uq.model)[-1], uq.tap)
        self.example, self.names, self.threshold, self.training = example, names, threshold, False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.example.inputs, inputs, strict=True))
        with Replacing(SAFE):
            return super().forward(*self.example.arguments(named))

    def read(self, observed: Pass) -> tuple[Tensor, ...]:
        with Replacing(FAST):
            return tuple(self.chosen(self.tap.predict(observed)).values())

    def chosen(self, out: Prediction) -> Inputs:
        fields = out._asdict()
        if "accept" in self.names:
            fields["accept"] = confident(out, self.threshold)
        return {name: fields[name] for name in self.names}


def export_onnx(
    uq: "Handle",
    path: Path,
    arguments: Any,
    outputs: Sequence[str] | None,
    threshold: float | None,
    dynamic: Sequence[int] | None,
) -> dict[str, tuple[int | str, ...]]:
    """See `Handle.export_onnx`."""
    try:
        import onnx  # noqa: F401
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            "export_onnx needs the onnx extra. In a clone: pip install '.[onnx]'"
        ) from error

    example, names = Example(arguments, uq.tap.keys), _names(outputs, threshold)
    if clash := set(names) & set(example.inputs):
        raise ValueError(
            f"Expected inputs and outputs of different names, received {sorted(clash)} as both. "
            "Leave it out of the example, or out of outputs=."
        )
    uq.tap.watch.stamp = None  # so that every weight is compared
    graph = _Graph(uq, example, names, threshold)

    def expected(inputs: Inputs) -> Inputs:
        with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
            return graph.chosen(uq.predict(*example.arguments(inputs)))

    cases, free = [(example.inputs, expected(example.inputs))], Axes()
    for axes in example.axes():
        if dynamic is not None and not any(axis in dynamic for _, axis in axes):
            continue
        # One more than the example's size would show padding that the trace has fixed.
        for extra in (None, 1) if axes[0][1] else (None,):
            inputs = example.grown(axes, extra)
            try:
                cases.append((inputs, expected(inputs)))
            except (RuntimeError, ValueError, IndexError, AssertionError):
                if dynamic is not None and not extra:
                    raise
                break  # the model takes no such size
            free += [] if extra else axes

    # A trace of one scan would take the shortcuts for one.
    traced = cases[1 if free and free[0][1] == 0 else 0][0]
    uq.observe(*example.arguments(traced))  # from which the trace takes the model's crop
    sizes = {name: {a: f"{name}_{a}" for own, a in free if own == name} for name in traced}
    file = io.BytesIO()
    with evaluating(uq.model), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the comparison finds what the tracer only suspects
        torch.onnx.export(
            graph,
            tuple(traced.values()),
            file,  # type: ignore[arg-type]
            input_names=list(traced),
            output_names=list(names),
            dynamic_axes=sizes,
            opset_version=_OPSET,
            dynamo=False,
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    for inputs, want in cases:
        if problem := _difference(session, inputs, want):
            shapes = {name: tuple(value.shape) for name, value in inputs.items()}
            remedy = (
                "Export the model in float32, with no randomness and with operators that trace."
                if inputs is example.inputs
                else "The model turns a size or a value into a Python number, which a graph "
                "fixes. Keep it a tensor, or name fewer axes in dynamic=, such as (0,) or ()."
            )
            raise RuntimeError(
                f"Expected the graph to agree with predict, but for {shapes} {problem}. "
                f"Nothing was written. {remedy}"
            )
    with replacing(path) as target:
        target.write(file.getvalue())
    return {value.name: tuple(value.shape) for value in session.get_inputs()}


def _names(outputs: Sequence[str] | None, threshold: float | None) -> Sequence[str]:
    known = (*Prediction._fields, "accept")
    if outputs is None:
        return Prediction._fields if threshold is None else known
    if not outputs or len(set(outputs) & set(known)) < len(outputs):
        raise ValueError(f"Expected outputs as a list from {known}, received {outputs!r}.")
    if "accept" in outputs and threshold is None:
        raise ValueError(
            "Expected a threshold for the output 'accept', received none. Fit an Abstention for "
            "this handle first, or pass threshold=."
        )
    return outputs


def _difference(session: Any, inputs: Inputs, expected: Inputs) -> str | None:
    """How the graph's outputs differ, if they do by more than rounding."""
    feed = {value.name: inputs[value.name].numpy(force=True) for value in session.get_inputs()}
    try:
        outputs = map(torch.from_numpy, session.run(None, feed))
    except Exception as error:  # onnxruntime's have no other base
        return f"it fails: {error}"
    for (name, want), got in zip(expected.items(), outputs, strict=True):
        if got.shape != want.shape:
            return f"its {name} have the shape {tuple(got.shape)}, not {tuple(want.shape)}"
        wrong = ~torch.isclose(got.float(), want.cpu().float(), _TOLERANCE, _TOLERANCE)
        points = wrong.numel() / (want.shape[1] if name == "probs" else 1)
        if wrong.sum() > _STRAYS * points:
            return f"{wrong.float().mean():.1%} of its {name} differ"
    return None
