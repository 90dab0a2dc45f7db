"""Selection of each band's domain from `task.domain`, metadata, names and the other bands."""

from statistics import mode

import numpy as np

from speckle_runner.io.band_names import get_declared_domain
from speckle_runner.preprocessing.band_reader import BandReader
from speckle_runner.preprocessing.radiometry.domain_detection import detect_unsigned_domain
from speckle_runner.preprocessing.radiometry.domains import is_calibrated_db, is_calibrated_linear
from speckle_runner.preprocessing.sampling import Sampler

MIN_VOTING_BANDS, MAX_VOTING_BANDS = 3, 7
"""A majority needs three bands, and each voting band of a long stack costs one more read."""


def select_band_domains(
    reader: BandReader, bands: list[int], sampler: Sampler
) -> dict[int, str | None]:
    """Return the domain of each band, or None if it must be detected from the band's speckle.

    `task.domain` overrides a domain that all bands share. If their domains differ, it applies to
    the bands whose domain is unknown. Nor does it override metadata that the values confirm.
    """
    setting, source = reader.settings.domain, reader.source
    real_bands = [band for band in bands if reader.get_dtype(band).kind != "c"]
    known: dict[int, str | None] = {}
    confirmed: set[int] = set()
    for band in real_bands:
        values = np.concatenate([values[~np.isnan(values)] for _, values in sampler(band)])
        declared = get_declared_domain(source.get_band_info(band), source.file_stem)
        # Conversions often leave a stale unit or name, so unambiguous values take precedence.
        is_db, is_linear = is_calibrated_db(values), is_calibrated_linear(values)
        known[band] = "db" if is_db else None if is_linear and declared == "db" else declared
        contradicts_setting = is_linear if setting == "db" else is_db and setting != "log"
        if contradicts_setting and declared == known[band]:
            confirmed.add(band)
    if setting is None:
        if reader.settings.expects_scans:
            unknown = [band for band in real_bands if not known[band]]
            known.update((band, "log") for band in unknown if reader.get_dtype(band) == np.uint8)
        majority = _find_majority_domains(reader, [b for b in real_bands if not known[b]], sampler)
        return {band: known.get(band) or majority.get(band) for band in bands}
    is_mixed = len(set(known.values())) > 1 and setting != "log"
    # Beside real bands, complex bands ignore the setting.
    domains: dict[int, str | None] = dict.fromkeys(bands, None if real_bands else setting)
    return domains | {
        band: (known[band] or setting) if is_mixed or band in confirmed else setting
        for band in real_bands
    }


def _find_majority_domains(
    reader: BandReader, bands: list[int], sampler: Sampler
) -> dict[int, str | None]:
    """Assign one domain, by majority vote, to unsigned-integer bands with the same name.

    Near a threshold, the frames of one stack could otherwise get different domains.
    """
    stacks: dict[tuple[str, np.dtype], list[int]] = {}
    for band in bands:
        if (dtype := reader.get_dtype(band)).kind == "u":
            stacks.setdefault((reader.source.get_band_info(band).name, dtype), []).append(band)
    domains: dict[int, str | None] = {}
    for (_, dtype), stack in stacks.items():
        if len(stack) < MIN_VOTING_BANDS:
            continue
        voting_bands = stack[:: -(-len(stack) // MAX_VOTING_BANDS)]
        band_samples = (
            [values / reader.settings.scale for _, values in sampler(band)] for band in voting_bands
        )
        majority = mode(detect_unsigned_domain(samples, dtype) for samples in band_samples)
        domains |= dict.fromkeys(stack, majority)
    return domains
