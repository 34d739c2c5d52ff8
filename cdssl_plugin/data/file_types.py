"""The file extensions that are read as images, and advice for the formats that are not."""

import re

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
    *(".jfif", ".jpe", ".heic", ".heif", ".avif"),
)
TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")

_IMAGE_EXTENSION_PATTERN = re.compile("|".join(map(re.escape, IMAGE_EXTENSIONS)), re.IGNORECASE)
_UNSUPPORTED_FORMAT_HINTS = {
    (".dcm", ".dicom", ".ima"): (
        "DICOM is not read directly. From Python, pass "
        "[pydicom.dcmread(path).pixel_array for path in paths]"
    ),
    (".nii", ".nii.gz"): (
        "NIfTI is not read directly. From Python, pass the slices of "
        "nibabel.load(path).get_fdata() as an array of shape (n, h, w)"
    ),
    (".h5", ".hdf5", ".hdf", ".he5"): (
        'HDF5 is not read directly. From Python, pass a dataset such as h5py.File(path)["images"]'
    ),
    (".mat",): (
        'MATLAB files are not read directly. From Python, pass scipy.io.loadmat(path)["images"]'
    ),
    (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip"): (
        "archives are not read directly. From Python, call "
        "shutil.unpack_archive(path, directory), and pass the directory"
    ),
    (".parquet", ".arrow"): (
        "Parquet and Arrow are not read directly. From Python, pass one split of "
        "datasets.load_dataset(...)"
    ),
    (".pt", ".pth", ".pkl", ".pickle"): (
        "pickled files are not read directly. From Python, load the file and pass its images"
    ),
    (".mp4", ".mov", ".avi", ".mkv", ".webm"): (
        "video is not read directly. Extract the frames to a directory, and pass the directory"
    ),
    (".xlsx", ".xls", ".ods", ".json", ".jsonl"): (
        "this table format is not read directly. Save the table as CSV, or pass a pandas "
        "DataFrame from Python"
    ),
}


def has_image_extension(path: str, *, anywhere: bool = False) -> bool:
    """Return whether `path` ends in an image extension, or with `anywhere` contains one."""
    if anywhere:
        return _IMAGE_EXTENSION_PATTERN.search(path) is not None
    return path.lower().endswith(IMAGE_EXTENSIONS)


def get_unsupported_format_hint(path: str) -> str | None:
    """Return how to use the file `path`, if it has a known format that is not read."""
    for extensions, hint in _UNSUPPORTED_FORMAT_HINTS.items():
        if path.lower().endswith(extensions):
            return hint
    return None
