"""Grouping of a source's bands into polarimetric matrices, by band name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from speckle_runner.errors import FileFormatError, InputError, ParameterError
from speckle_runner.io.band_names import IMAGINARY, POLARISATION, REAL, split_words
from speckle_runner.io.source import BandInfo, Source
from speckle_runner.numerics.hermitian_layout import MATRIX_SIZES, MatrixElement, list_elements

POLARISATION_ORDER = ("hh", "hv", "vh", "vv", "rh", "rv", "lh", "lv", "ch", "cv")
SINCLAIR_CHANNELS = {"s11": "hh", "s12": "hv", "s21": "vh", "s22": "vv"}
"""PolSARpro's channel names."""
TERM_PATTERN = re.compile(
    rf"\b(?:(?P<letter>[ct])[1-9]{{2}}|(?:{POLARISATION}){{1,2}}|s[12]{{2}})\b"
)
ELEMENT_PATTERN = re.compile(r"\b[ct][1-9]{2}\b")
SNAP_UNITS = {"": "intensity", "real": "real", "imag": "imaginary"}
"""The units by which SNAP identifies the parts of a matrix element."""


class OutputBand(NamedTuple):
    """A band of the result."""

    source_band: int
    """The source band that supplies its position and metadata."""
    name: str
    unit: str
    is_complex: bool = False
    """Whether it stores both planes of a cross term."""
    is_mirror: bool = False
    """Whether it is in the lower triangle, and thus the conjugate of the preceding output."""


@dataclass(frozen=True)
class CovarianceBands:
    """The bands that form one matrix image."""

    kind: str
    """The basis and the matrix size, such as C3 or T3."""
    outputs: Sequence[OutputBand]
    """In the order of `list_elements`. Without `channels`, each is read from its `source_band`."""
    channels: Sequence[tuple[int, ...]] = ()
    """For single-look complex input: per channel, one complex band or an (I, Q) pair."""
    gains: Sequence[float] = ()
    """The amplitude factor of each channel."""

    @property
    def bands(self) -> set[int]:
        """The indices of all source bands that are read."""
        return {output.source_band for output in self.outputs}.union(*self.channels)


TermBands = dict[str, dict[str, int]]
"""Band indices by term, such as "c12" or "hv", and then by part: "real", "imag" or ""."""


def find_matrices(source: Source, variables: Sequence[str] = ()) -> list[CovarianceBands]:
    """Group the bands into one matrix image per container group, name suffix and frame.

    If `variables` is not empty, only the bands that it names are used.
    """
    infos = {band: source.get_band_info(band) for band in range(source.band_count)}
    for variable in variables:
        if not any(_matches_variable(info, variable) for info in infos.values()):
            raise ParameterError("task.variables", list(variables), f"no band is named {variable}")
    if variables:
        infos = {
            band: info
            for band, info in infos.items()
            if any(_matches_variable(info, variable) for variable in variables)
        }
    groups: dict[tuple[str, ...], TermBands] = {}
    for band, info in infos.items():
        (group_path, _, name), frame = info.name.rpartition("/"), info.frame
        if ELEMENT_PATTERN.search(split_words(frame)):  # The elements are labels of a dimension.
            name, frame = f"{frame} {name}", ""
        if not (match := TERM_PATTERN.search(words := split_words(name))):
            continue
        term, rest = SINCLAIR_CHANNELS.get(match[0], match[0]), TERM_PATTERN.sub("", words, 1)
        part = "real" if REAL.search(rest) else "imag" if IMAGINARY.search(rest) else ""
        family = match["letter"] or ("channels" if term in POLARISATION_ORDER else "products")
        if family != "channels" or part or source.get_dtype(band).kind == "c":
            label = "_".join(IMAGINARY.sub("", REAL.sub("", rest)).split())
            terms = groups.setdefault((family, group_path, label, frame), {})
            terms.setdefault(term, {})[part] = band
    # A single term, such as `C11_mask`, is not a matrix.
    groups = {key: terms for key, terms in groups.items() if len(terms) > 1}
    has_labels = len({label for _, _, label, _ in groups}) > 1
    # Stored elements take precedence over channels.
    matrices = [
        _assemble_elements(source, family, terms)
        for (family, *_), terms in groups.items()
        if family != "channels"
    ] or [
        _assemble_channels(terms, group_path, label if has_labels else "")
        for (_, group_path, label, _), terms in groups.items()
    ]
    if not matrices and len(infos) in MATRIX_SIZES and _are_complex_channels(source, list(infos)):
        matrices = [_build_channel_matrix([(band,) for band in infos], [1.0] * len(infos), "", "")]
    if not matrices:
        names = ", ".join(list(dict.fromkeys(i.name for i in infos.values() if i.name))[:8])
        raise InputError(
            f"not a covariance: its {len(infos)} band(s) ({names or 'unnamed'}) are neither matrix "
            "elements (C11, C12_real, …) nor 2 to 4 complex channels. For intensities use task=sar"
        )
    if len(kinds := sorted({matrix.kind for matrix in matrices})) > 1:
        raise InputError(
            f"contains {' and '.join(kinds)}; select the bands of one matrix with task.variables"
        )
    return matrices


def _matches_variable(info: BandInfo, variable: str) -> bool:
    """Match by name or by term: `VV` also selects `i_VV` and `q_VV`, and `C12` both its parts."""
    match = TERM_PATTERN.search(split_words(info.name))
    terms = (match[0], SINCLAIR_CHANNELS.get(match[0])) if match else ()
    return info.matches_name(variable) or variable.lower() in terms


def _are_complex_channels(source: Source, bands: list[int]) -> bool:
    """Return whether all `bands` are complex and none is a frame (an acquisition or a page)."""
    return all(
        source.get_dtype(band).kind == "c" and not source.get_band_info(band).frame
        for band in bands
    )


def _assemble_elements(source: Source, family: str, terms: TermBands) -> CovarianceBands:
    """Order stored elements, named by index (C12) or by polarisation pair (NISAR's HHHV)."""
    if family == "products":
        axes = [
            polarisation
            for polarisation in POLARISATION_ORDER
            if any(polarisation in (term[:2], term[2:]) for term in terms)
        ]
        # The first row of the upper triangle has the most terms: VVVH implies that VV is the
        # first channel, and VHVV that it is the second.
        axes.sort(key=lambda polarisation: -sum(term.startswith(polarisation) for term in terms))
        prefix, letter = "", "C"
    else:
        axes = [str(n + 1) for n in range(max(int(digit) for term in terms for digit in term[1:]))]
        prefix, letter = family, family.upper()
    if (size := len(axes)) not in MATRIX_SIZES:
        raise InputError(f"contains {size} x {size} matrices; only 2 x 2 to 4 x 4 are supported")
    outputs, missing_names = [], []
    for row, column, part in list_elements(size):
        term, lower_term = (
            f"{prefix}{axes[row]}{axes[column]}",
            f"{prefix}{axes[column]}{axes[row]}",
        )
        if not (output := _find_plane_band(source, terms.get(term, {}), part)):
            missing_names.append(f"{term.upper()}_{part}".rstrip("_"))
        elif not (output.is_complex and part == "imag"):
            outputs.append(output)
            mirror = _find_plane_band(source, terms.get(lower_term, {}), part) if part else None
            if mirror and mirror.is_complex == output.is_complex:
                outputs.append(mirror._replace(is_mirror=True))
    if missing_names:
        raise FileFormatError(
            f"incomplete {letter}{size} matrix: it lacks {', '.join(missing_names)}. "
            "For intensities alone use task=sar task.domain=intensity"
        )
    return CovarianceBands(f"{letter}{size}", outputs)


def _find_plane_band(source: Source, parts: dict[str, int], part: str) -> OutputBand | None:
    """Find the band that stores the plane `part`, among the bands of one element."""
    band = parts.get(part, parts.get("" if part else "real"))
    if band is None:
        return None
    is_complex = bool(part) and part not in parts
    if is_complex and source.get_dtype(band).kind != "c":
        return None
    name = source.get_band_info(band).name
    return OutputBand(band, name, "complex" if is_complex else SNAP_UNITS[part], is_complex)


def _assemble_channels(terms: TermBands, group_path: str, label: str) -> CovarianceBands:
    """Order named channels. Of two, the co-polarised is first; of three, HV has the gain √2."""
    names = [polarisation for polarisation in POLARISATION_ORDER if polarisation in terms]
    if len(names) not in MATRIX_SIZES:
        raise InputError(f"has {len(names)} channels; select 2 to 4 with task.variables")
    if len(names) == 2:
        names.sort(key=lambda polarisation: polarisation[0] != polarisation[1])
    channels = []
    for name in names:
        parts = ("",) if "" in terms[name] else ("real", "imag")
        if not all(part in terms[name] for part in parts):
            raise FileFormatError(f"has only one of the I and Q bands of {name.upper()}")
        channels.append(tuple(terms[name][part] for part in parts))
    is_symmetrised = len(names) == 3 and (names[0], names[2]) == ("hh", "vv")
    gains = [1, 2**0.5, 1] if is_symmetrised else [1.0] * len(names)
    return _build_channel_matrix(channels, gains, group_path, label)


def _build_channel_matrix(
    channels: list[tuple[int, ...]], gains: list[float], group_path: str, label: str
) -> CovarianceBands:
    def build_output(element: MatrixElement) -> OutputBand:
        name = f"{group_path}/{element.format_name('C')}_{label}".strip("/_")
        return OutputBand(channels[0][0], name, SNAP_UNITS[element.part])

    outputs = list(map(build_output, list_elements(len(channels))))
    return CovarianceBands(f"C{len(channels)}", outputs, channels, gains)
