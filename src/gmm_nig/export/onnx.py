"""A model and its head as one ONNX file, which is checked before it is written."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..prediction import Prediction
from ..support.files import replacing
from .examples import Axes, Example
from .rules import COLUMNS, FAST, SAFE, Replacing

OF_SCANS = "expected_accuracy", "coverage", "alarm"
_OPSET = 17  # the newest of torch 2.4
_TOLERANCE = 2e-3
_STRAYS = 0.005  # the share of points at which rounding may decide a voxel, a label or a shortlist

Inputs = dict[str, Tensor]


class _Graph(nn.Module):
    """From the example's tensors to the outputs of a module that has a `read` for the head."""

    def __init__(self, module: Any, example: Example) -> None:
        super().__init__()
        self.module, self.example, self.training, read = module, example, False, module.read

        def read_quickly(observed: Any) -> tuple[Tensor, ...]:
            with Replacing(COLUMNS), Replacing(FAST):
                return tuple(read(observed))

        module.read = read_quickly

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.example.inputs, inputs, strict=True))
        with Replacing(SAFE):
            return self.module(*self.example.arguments(named))


def write(
    path: Path,
    module: nn.Module,
    eager: Callable[..., list[Tensor]],
    example: Example,
    names: Sequence[str],
    dynamic: Sequence[int] | None,
) -> dict[str, tuple[int | str, ...]]:
    """Trace the module, and compare the graph with `eager`. See `Handle.export_onnx`."""
    try:
        import onnx  # noqa: F401
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            "export_onnx needs the onnx extra. In a clone: pip install '.[onnx]'"
        ) from error

    if clash := set(names) & set(example.inputs):
        raise ValueError(
            f"Expected inputs and outputs of different names, received {sorted(clash)} as both. "
            "Leave it out of the example, or out of outputs=."
        )

    def expected(inputs: Inputs) -> Inputs:
        with _without_tf32():
            return dict(zip(names, eager(*example.arguments(inputs)), strict=True))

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
    expected(traced)  # from which the trace takes the model's crop
    sizes = {name: {a: f"{name}_{a}" for own, a in free if own == name} for name in traced}
    file = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the comparison finds what the tracer only suspects
        torch.onnx.export(
            _Graph(module, example),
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


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Onnxruntime computes in full float32. Torch refuses a mix of its two ways to say so."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        owners = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
        name, value = "fp32_precision", "ieee"
    else:
        owners, name, value = (backends.cuda.matmul, backends.cudnn), "allow_tf32", False  # type: ignore[assignment]
    before = [getattr(owner, name) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, name, value)
        yield
    finally:
        for owner, earlier in zip(owners, before, strict=True):
            setattr(owner, name, earlier)


def output_names(outputs: Sequence[str] | None, threshold: float | None) -> Sequence[str]:
    known = (*Prediction._fields, "accept", *OF_SCANS)
    if outputs is None:
        return Prediction._fields + ("accept",) * (threshold is not None)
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
