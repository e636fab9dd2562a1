"""Says where each of a model's parameters lies on disk. Loading and saving both follow it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

ParameterPath = tuple[str | int, ...]
Shape = tuple[int, ...]

# What a module's parameters are called on disk.
SUFFIXES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}


def is_kernel(path: ParameterPath) -> bool:
    return str(path[-1]).endswith(("kernel", "kernels"))


@dataclass(frozen=True, eq=False)
class Part:
    """Output features of a parameter, and the rows of a tensor that hold them."""

    path: ParameterPath
    rows: np.ndarray
    features: slice = field(default_factory=lambda: slice(None))
    expert: int | None = None
    # If given, a kernel [in, heads * width] is stored as [heads, in, width].
    heads: int | None = None
    # What the stored values have been multiplied by.
    factor: float = 1

    def view(self, parameter: np.ndarray) -> np.ndarray:
        """Those features, as a view [..., rows, columns] of the parameter."""
        if self.heads:
            return parameter.reshape(len(parameter), self.heads, -1).swapaxes(0, 1)
        if self.expert is not None:
            parameter = parameter[self.expert]
        if parameter.ndim == 1:
            parameter = parameter[:, None]
        elif is_kernel(self.path):
            parameter = parameter.swapaxes(-1, -2)
        return parameter[..., self.features, :]

    def index(self, stored: np.ndarray, view: np.ndarray) -> tuple[np.ndarray, tuple]:
        """The tensor in the form of `view`, and the index of this part in it."""
        first, last = self.rows[0], self.rows[-1]
        # A slice reads without a copy.
        rows = slice(first, last + 1) if last - first + 1 == len(self.rows) else self.rows
        return stored.reshape(*view.shape[:-2], -1, view.shape[-1]), (..., rows, slice(None))


@dataclass(frozen=True, eq=False)
class Tensor:
    """One tensor of a checkpoint. A projection is stored [out, in], the transpose of its kernel."""

    name: str
    shape: Shape
    parts: tuple[Part, ...]
    # What is added to the parameter. mlx-lm stores a zero-centred norm's whole factor.
    offset: int = 0

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def paths(self) -> tuple[ParameterPath, ...]:
        """The model's parameters that it holds, such as `("layers", 0, "mlp_norm", "scale")`."""
        return tuple(part.path for part in self.parts)

    def gather(self, parameters: Mapping[ParameterPath, np.ndarray], dtype: np.dtype) -> np.ndarray:
        """The tensor, from the parameters that it holds."""
        stored = np.empty(self.shape, dtype)
        for part in self.parts:
            view = part.view(parameters[part.path])
            matrix, index = part.index(stored, view)
            self._copy(affine(view, part.factor, self.offset), matrix, index)
        return stored

    def scatter(self, stored: np.ndarray, path: ParameterPath, parameter: np.ndarray) -> None:
        """Writes into one parameter what the tensor holds of it."""
        view = (part := self.parts[self.paths.index(path)]).view(parameter)
        matrix, index = part.index(stored, view)
        self._copy(affine(matrix[index], 1 / part.factor, -self.offset), view, ...)

    def _copy(self, values: np.ndarray, target: np.ndarray, index: Any) -> None:
        if target.dtype == np.float16 != values.dtype and max(values.max(), -values.min()) > 65504:
            raise ValueError(f"{self.name} has values too large for float16: use bfloat16")
        target[index] = values


def affine(values: np.ndarray, factor: float, offset: int = 0) -> np.ndarray:
    return values if (factor, offset) == (1, 0) else values.astype(np.float32) * factor + offset


@dataclass(frozen=True)
class Layout:
    """Collects tensors under a prefix on disk, for one module of the model.

    Parameters that the model lacks are passed over, so a family can name every option at once.
    """

    parameters: Mapping[ParameterPath, Shape]
    # The tensors of the checkpoint that the model comes from, which choose among spellings.
    stored: Mapping[str, Shape]
    # Whether the tensors are in mlx-lm's form. It holds some kernels by head, and adds 1 to some
    # norms.
    mlx: bool = False
    heads: Mapping[ParameterPath, int] = field(default_factory=dict)
    zero_centered: Container[ParameterPath] = ()
    tensors: list[Tensor] = field(default_factory=list)
    # The modules that mlx-lm does not pack.
    plain: set[ParameterPath] = field(default_factory=set)
    prefix: str = ""
    module: ParameterPath = ()

    def within(self, name: str, *module: str | int) -> "Layout":
        return replace(self, prefix=f"{self.prefix}{name}.", module=self.module + module)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.stored

    def holds(self, module: str) -> bool:
        """Whether the model has this projection."""
        return (*self.module, module, "kernel") in self.parameters

    def keep_plain(self, *modules: str) -> None:
        self.plain.update((*self.module, module) for module in modules)

    def fold(self, factors: Mapping[ParameterPath, float]) -> None:
        """Says that these parameters, laid out already, are stored multiplied by a number."""
        for index, tensor in enumerate(self.tensors):
            parts = (replace(part, factor=factors.get(part.path, 1)) for part in tensor.parts)
            self.tensors[index] = replace(tensor, parts=tuple(parts))

    def spelled(self, *names: str) -> str:
        """Whichever of these modules the checkpoint has, or else the first."""
        return next((name for name in names if self.has(f"{name}.weight")), names[0])

    def modules(self, **modules: str) -> None:
        """Each keyword is the name on disk of one projection, norm or table."""
        for name, module in modules.items():
            self.fused(name, module)

    def fused(self, name: str, *modules: str, groups: int = 1) -> None:
        """Modules that are one on disk: `groups` runs of rows, with a share of each in turn."""
        for parameter, suffix in SUFFIXES.items():
            paths = [(*self.module, module, parameter) for module in modules]
            self.add(f"{name}.{suffix}", paths, groups=groups)

    def array(self, name: str, *parameters: str, shape: Shape | None = None) -> None:
        """Parameters of this module itself, one after another."""
        self.add(name, [(*self.module, parameter) for parameter in parameters], shape=shape)

    def experts(self, kernels: Mapping[str, str]) -> None:
        """Stacked kernels, by what each expert's own tensor is called."""
        for expert in range(self.parameters[(*self.module, "down_kernels")][0]):
            for name, own in kernels.items():
                _, columns, rows = self.parameters[path := (*self.module, own)]
                part = Part(path, np.arange(rows), expert=expert)
                self._append(f"experts.{expert}.{name}.weight", (rows, columns), [part])

    def convolutions(self, names: Sequence[str], *taps: str) -> None:
        """Depthwise weights [channels, 1, size]: one tensor for all `taps`, or one for each.

        Where the checkpoint has cut their channels at other places, its cuts are followed.
        mlx-lm's are [channels, size, 1].
        """
        paths = [(*self.module, name) for name in taps]
        widths = [self.parameters[path][0] for path in paths]
        cuts = [(self.stored.get(f"{self.prefix}{name}.weight") or (0,))[0] for name in names]
        if sum(cuts) != sum(widths) or 0 in cuts:
            cuts = widths if len(names) > 1 else [sum(widths)]
        size = self.parameters[paths[0]][1]
        for name, count, end in zip(names, cuts, np.cumsum(cuts), strict=True):
            parts = []
            for path, width, stop in zip(paths, widths, np.cumsum(widths), strict=True):
                low, high = max(end - count, stop - width), min(end, stop)
                if low < high:
                    features = slice(low - stop + width, high - stop + width)
                    parts.append(Part(path, np.arange(low, high) - end + count, features))
            self._append(
                f"{name}.weight", (count, size, 1) if self.mlx else (count, 1, size), parts
            )

    def add(
        self,
        name: str,
        paths: Sequence[ParameterPath],
        groups: int = 1,
        shape: Shape | None = None,
    ) -> None:
        paths = [path for path in paths if path in self.parameters]
        if not paths:
            return
        if len(paths) == 1 and (heads := self.heads.get(paths[0])):
            rows, columns = self.parameters[paths[0]]
            part = Part(paths[0], np.arange(rows), heads=heads)
            self._append(name, (heads, rows, columns // heads), [part])
            return
        views = [self._view_shape(path) for path in paths]
        counts = [view[-2] for view in views]
        runs = np.arange(sum(counts)).reshape(groups, -1)
        shares = np.split(runs, np.cumsum(counts)[:-1] // groups, axis=1)
        if shape is None:
            shape = (*views[0][:-2], sum(counts), views[0][-1])[: len(self.parameters[paths[0]])]
        parts = [Part(path, share.ravel()) for path, share in zip(paths, shares, strict=True)]
        self._append(name, shape, parts)

    def _view_shape(self, path: ParameterPath) -> Shape:
        return Part(path, np.empty(0)).view(np.broadcast_to(0, self.parameters[path])).shape

    def _append(self, name: str, shape: Shape, parts: Sequence[Part]) -> None:
        offset = int(parts[0].path in self.zero_centered)
        self.tensors.append(Tensor(self.prefix + name, shape, tuple(parts), offset))
