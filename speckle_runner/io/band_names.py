"""Classification of bands and files by their metadata and names."""

import re
from enum import Enum, auto

from speckle_runner.io.source import BandInfo


class BandType(Enum):
    """The content of a band, as its name and unit declare it."""

    BACKSCATTER = auto()
    DOUBTFUL = auto()
    """Matches both backscatter and auxiliary names: `VV_mask`, `gamma0_slope_corrected`."""
    AUXILIARY = auto()
    RATIO = auto()
    I = auto()  # noqa: E741
    Q = auto()
    CROSS_TERM = auto()
    PHASE = auto()
    UNKNOWN = auto()


def _compile_keywords(keywords: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of the space-separated `keywords` as a whole word."""
    return re.compile(rf"\b({'|'.join(keywords.split())})\b")


POLARISATION = "(?:hh|hv|vh|vv|rh|rv|lh|lv|ch|cv)"
BACKSCATTER = _compile_keywords(
    rf"(?P<pol>{POLARISATION})(?P=pol)? (sigma|gamma|beta)(0|nought|naught|\snought|\snaught) "
    r"amplitude amp intensity backscatter nrcs slc (co|cross)\s?pol [ct](11|22|33|44)"
)
AUXILIARY = _compile_keywords(
    r"\w*angles? incid\w* inc lia theta alpha (data)?masks? layover shadow elevation elev "
    r"heights? altitude dem dtm dsm hgt srtm slope aspect class(es|ification)? landcover lulc "
    r"labels? flags? qa lat(itude)? lon(gitude)? n?looks ^area$ "
    r"factor anf nesz lut"
)
AUXILIARY_UNITS = ("deg", "degree", "degrees", "m", "meters", "metres")
NOISY_AUXILIARY = _compile_keywords(
    "coh coherence corr correlation hillshade entropy anisotropy ndvi"
)
"""Auxiliary bands that pixel statistics cannot distinguish from speckle."""
PRODUCT_LAYER = _compile_keywords(
    r"(contribut\w+|scattering|pix)\sarea (gamma\ssigma|gs|pix)\sratio (ls|inc)\smap linci "
    r"(inc|dem\sseg|pix|psi|u|v)\sgeo angle\sfrom\sellipsoid "
    r"rtc\d\d\sg\s.*\s(area|dem|rgb)$ ^date$ ^[ns]\d\d[ew]\d{3}\s\d+\s(date|mask)"
)
"""The auxiliary layers of pyroSAR, HyP3 and the PALSAR mosaics, which may name a polarisation."""
FILE_DOMAIN_PATTERNS = {
    "db": re.compile(r"_RTC\d\d_G_[gs]d[uw]\w{3}_|_d[bB]$"),
    "amplitude": re.compile(r"_RTC\d\d_G_[gs]a[uw]\w{3}_|_sl_[HV]{2}(_[FU]\w{5})?$"),
    "intensity": re.compile(r"_RTC\d\d_G_[gs]p[uw]\w{3}_|(gamma|sigma)0-(rtc|elp)(_geo)?$"),
}
"""HyP3's scale code, pyroSAR's suffixes, and the digital numbers of the PALSAR mosaics."""
CROSS_TERM = _compile_keywords(
    rf"[ct](12|13|14|23|24|34) (?P<pol>{POLARISATION})(?!(?P=pol)){POLARISATION} ifg interferogram"
)
PHASE = _compile_keywords("phase pha phi")
RATIO = _compile_keywords("ratio cr rvi rfdi diff difference")
SUM = _compile_keywords("sum span plus total mean")
REAL = _compile_keywords("i re real")
IMAGINARY = _compile_keywords("q im imag imaginary")
WORD_BOUNDARY = re.compile(
    r"(?<=[a-z]{2})(?=[A-Z])|(?<=[a-z])(?=[A-Z][a-z])|(?<=[a-z]0)(?=[A-Za-z])|(?<=[HV]{2})(?=dB)"
)
DOMAIN_PATTERNS = {
    "db": _compile_keywords("db decibels?"),
    "intensity": _compile_keywords(
        rf"intensity power (?P<pol>{POLARISATION})(?P=pol) m2\sm2 m2\sm\s2"
    ),
    "amplitude": _compile_keywords("amplitude"),
    "log": _compile_keywords(r"log\scompressed"),
}


def split_words(name: str) -> str:
    """Convert `incidenceAngle_VV` to `incidence angle vv`. A unit such as dB stays one word."""
    return " ".join(re.findall(r"[^\W_]+", WORD_BOUNDARY.sub(" ", name))).lower()


def _is_ratio(name: str) -> bool:
    """Return whether `name` has a ratio keyword, or two distinct polarisations once each."""
    words = split_words(name)
    polarisations = [word for word in words.split() if re.fullmatch(POLARISATION, word)]
    is_pair = len(polarisations) == len(set(polarisations)) == 2 and not SUM.search(words)
    return is_pair or bool(RATIO.search(words))


def _split_base_name(info: BandInfo) -> str:
    """Return the words of the name and the frame, without parent groups. `VV/VH` is not a path."""
    is_path = not _is_ratio(info.name)
    return split_words(f"{info.name.rpartition('/')[2] if is_path else info.name} {info.frame}")


def classify_band_name(info: BandInfo) -> BandType:
    """Classify a band by the first rule that its unit or name matches, or else by `long_name`."""
    words, unit = _split_base_name(info), split_words(info.unit)
    is_backscatter = bool(BACKSCATTER.search(words)) or unit in ("intensity", "amplitude")
    is_backscatter |= unit.endswith("db")
    if info.is_auxiliary or NOISY_AUXILIARY.search(words) or PRODUCT_LAYER.search(words):
        return BandType.AUXILIARY
    if (AUXILIARY.search(words) or unit in AUXILIARY_UNITS) and not PHASE.search(words):
        is_doubtful = is_backscatter and unit not in AUXILIARY_UNITS
        return BandType.DOUBTFUL if is_doubtful else BandType.AUXILIARY
    rules = (
        (BandType.PHASE, PHASE.search(words) or unit == "phase"),
        (BandType.CROSS_TERM, CROSS_TERM.search(words)),
        (BandType.I, REAL.search(words) or unit == "real"),
        (BandType.Q, IMAGINARY.search(words) or unit == "imaginary"),
        (BandType.RATIO, _is_ratio(words) and "+" not in info.name),
        (BandType.BACKSCATTER, is_backscatter),
    )
    for band_type, is_match in rules:
        if is_match:
            return band_type
    if info.long_name:
        # `long_name` is free text, in which keywords such as "i" or "difference" are unreliable.
        band_type = classify_band_name(BandInfo(info.long_name.replace("/", " ")))
        if band_type in (BandType.BACKSCATTER, BandType.DOUBTFUL, BandType.AUXILIARY):
            return band_type
    return BandType.UNKNOWN


def classify_file_name(stem: str) -> BandType:
    """Classify the unnamed bands of a file by a product's naming scheme, or by the last word.

    Earlier words may name a location, and so may the last one, which therefore is only doubtful.
    """
    words = split_words(stem)
    last_word = words.removesuffix(" map").rpartition(" ")[2]
    if re.fullmatch(r"[CT](12|13|14|23|24|34)_(real|imag)(\.bin)?", stem):
        return BandType.CROSS_TERM
    if PRODUCT_LAYER.search(words):
        return BandType.AUXILIARY
    if AUXILIARY.search(last_word) or NOISY_AUXILIARY.search(last_word):
        return BandType.DOUBTFUL
    is_polarised = re.search(r"\b[hv]{2}\b", words)
    is_backscatter = is_polarised and classify_band_name(BandInfo(stem)) is BandType.BACKSCATTER
    return BandType.BACKSCATTER if is_backscatter else BandType.UNKNOWN


def get_declared_domain(info: BandInfo, file_stem: str = "") -> str | None:
    """Return the radiometric domain that the unit, or else the name of the band or file, states."""
    for words in (split_words(info.unit), _split_base_name(info)):
        for domain, pattern in DOMAIN_PATTERNS.items():
            if pattern.search(words):
                return domain
    domains = (name for name, pattern in FILE_DOMAIN_PATTERNS.items() if pattern.search(file_stem))
    return next(domains, None)


def get_channel_name(info: BandInfo) -> str:
    """Return the part of the label that an I band and its Q band have in common."""
    return " ".join(IMAGINARY.sub("", REAL.sub("", split_words(info.label))).split())


def make_amplitude_name(name: str) -> str:
    """Name the amplitude of the I band `name` and its Q band: `i_VV` gives `Amplitude_VV`."""
    group, slash, base_name = name.rpartition("/")
    channel = re.sub(r"(?i)(?<![^\W_])(i|re|real)(?![^\W_])", "", base_name).strip("_ -.")
    return f"{group}{slash}Amplitude{'_' * bool(channel)}{channel}"


def replace_domain_name(name: str, domain: str) -> str:
    """Replace a domain in `name` with `domain`: `Sigma0_VV_db` gives `Sigma0_VV_intensity`."""
    return re.sub(r"(?i)(?<![^\W_])(db|intensity|power|amplitude)(?![^\W_])", domain, name)
