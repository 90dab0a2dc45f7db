"""Display names for the methods of a sweep, as `speckle-report --name` gives them."""

from collections.abc import Mapping
from dataclasses import replace

from speckle_runner.errors import InputError, ParameterError
from speckle_runner.io.output.directory import NOT_APPLICABLE, format_swept_value
from speckle_runner.report.labels import format_value
from speckle_runner.report.results import Entry, Results


def rename_methods(results: Results, names: Mapping[str, str]) -> Results:
    """Return `results` with a display name in place of the swept values that it selects.

    Each key of `names` is a selector: space-separated `solver.KEY=VALUE` pairs and a solver's name.
    The selector with the most pairs takes precedence.
    """
    if not names:
        return results
    if not all(name.strip() for name in names.values()):
        raise InputError("--name requires a display name that is not empty")
    selectors = {text: _parse_selector(text) for text in names}
    used_selectors, entries = set(), []
    for entry in results.entries:
        labels = {
            **entry.labels,
            "solver": entry.labels.get("solver", entry.settings.get("solver")),
        }
        matches = [text for text, pairs in selectors.items() if _is_selected(entry, pairs)]
        if matches:
            used_selectors.add(text := max(matches, key=lambda text: len(selectors[text])))
            labels |= dict.fromkeys(selectors[text].keys() & labels.keys(), NOT_APPLICABLE)
            labels["solver"] = names[text]
        entries.append(replace(entry, labels=labels))
    for text in sorted(names.keys() - used_selectors):
        raise ParameterError("--name", text, "selects no method of these results")
    keys = [
        key
        for key in dict.fromkeys(["solver", *results.swept_keys])
        if any(entry.labels[key] != NOT_APPLICABLE for entry in entries)
    ]
    renamed = replace(results, entries=entries, swept_keys=keys)
    if _count_configurations(renamed) < _count_configurations(results):
        raise InputError("--name gives different methods the same name, which would average them")
    return renamed


def _parse_selector(text: str) -> dict[str, str]:
    words = (word if "=" in word else f"solver={word}" for word in text.split())
    pairs = {key: value for key, _, value in (word.partition("=") for word in words)}
    if not pairs or any(key.partition(".")[0] != "solver" for key in pairs):
        example = "'dipm3' or 'auto solver.prior=tv'"
        raise ParameterError("--name", text, f"must select by solver keys, as in {example}")
    return pairs


def _is_selected(entry: Entry, pairs: Mapping[str, str]) -> bool:
    def list_spellings(value: object) -> set[str]:
        swept = str(format_swept_value(value))
        return {swept, swept.lower(), swept.replace(" ", ""), format_value(value)}

    values = entry.settings | entry.labels
    return all(key in values and text in list_spellings(values[key]) for key, text in pairs.items())


def _count_configurations(results: Results) -> int:
    return len({tuple(e.labels[key] for key in results.swept_keys) for e in results.entries})
