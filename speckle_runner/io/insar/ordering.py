"""The order of complex images, which determines the reference and the sign of the phase."""

from speckle_runner.io.band_names import split_words
from speckle_runner.io.insar.bands import ComplexImage, ImageSet
from speckle_runner.io.series.times import list_time_candidates, select_times

REFERENCE_WORDS = frozenset(("mst", "master", "ref", "reference"))


def sort_images(image_set: ImageSet) -> ImageSet:
    """Sort the images by acquisition time, if it is known, and put a named reference first."""
    images = image_set.images
    bands = (image.parts[0] for image in images)
    if times := select_times(
        [list_time_candidates(b.source, b.number, b.file_name) for b in bands]
    ):
        images = [images[index] for index in sorted(range(len(images)), key=times.__getitem__)]
    return image_set._replace(images=sorted(images, key=lambda image: not _is_reference(image)))


def _is_reference(image: ComplexImage) -> bool:
    return not REFERENCE_WORDS.isdisjoint(split_words(image.name).split())
