"""Names the formats that are not read, so that a refusal says what the file is."""

import re
from pathlib import PurePath

from conformal_torch.io.tables.errors import TableError

_SAVE = "Save it as CSV, JSON Lines, Parquet or xlsx"
_UNPACK = "Unpack it first; only gzip is read directly"
_BY_SUFFIXES = {
    ".xls .xlsx .xlsm": "an old .xls workbook, or has a password. Save it as .xlsx or CSV, with no password",
    ".xlsb": f"a binary Excel workbook. {_SAVE}",
    ".ods": f"an OpenDocument sheet. {_SAVE}",
    ".numbers": f"a Numbers sheet. {_SAVE}",
    ".npy .npz": f"a NumPy file, not a table with named columns. {_SAVE}, or read it in Python",
    ".pt .pth .ckpt": f"a PyTorch file, not a table with named columns. {_SAVE}, or read it in Python",
    ".safetensors": f"a safetensors file, not a table with named columns. {_SAVE}",
    ".pkl .pickle .joblib": f"a Python pickle, which is never read. {_SAVE}",
    ".arrow .feather .ipc": "an Arrow or Feather file. Save it as Parquet",
    ".avro": "an Avro file. Save it as Parquet",
    ".orc": "an ORC file. Save it as Parquet",
    ".h5 .hdf5 .hdf": f"an HDF5 file. {_SAVE}",
    ".nc": f"a NetCDF file. {_SAVE}",
    ".mat": f"a MATLAB file. {_SAVE}",
    ".rds .rdata .rda": f"an R data file. {_SAVE}",
    ".dta": f"a Stata file. {_SAVE}",
    ".sav": f"an SPSS file. {_SAVE}",
    ".sas7bdat .xpt": f"a SAS file. {_SAVE}",
    ".db .sqlite .sqlite3": f"an SQLite database. {_SAVE}",
    ".duckdb": f"a DuckDB database. {_SAVE}",
    ".pdf": "a PDF document, not a table",
    ".doc .docx": "a Word document, not a table",
    ".zip": f"a zip archive. {_UNPACK}",
    ".tar .tgz": f"a tar archive. {_UNPACK}",
    ".7z": f"packed with 7-Zip. {_UNPACK}",
    ".bz2": f"packed with bzip2. {_UNPACK}",
    ".xz": f"packed with xz. {_UNPACK}",
    ".zst": f"packed with zstd. {_UNPACK}",
}
_BY_FIRST_LINE = {
    r"<(\?xml|!doctype|html|table)\b": "a web page or XML. If a spreadsheet program opens it, save it as .xlsx or CSV",
    r"__label__\S+ ": f"in fastText's format. {_SAVE}, with the columns text and labels",
    r"@relation\s": f"an ARFF file. {_SAVE}",
    r"([-+]?\d[\d.,]* +)?\d+:[-+]?[\d.]+(e[-+]?\d+)? +\d+:[-+]?[\d.]": f"in LIBSVM's format. {_SAVE}",
    r"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with git lfs pull",
}


def unread_format(name: str) -> TableError | None:
    """The error for a file that could not be read, if its name tells its format."""
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    causes = (cause for suffixes, cause in _BY_SUFFIXES.items() if suffix in suffixes.split())
    return next((TableError(f"{name}: is {cause}") for cause in causes), None)


def refuse_other_text(name: str, lines: list[str]) -> None:
    """Refuses text that would otherwise pass for a table with strange columns. ARFF begins with `%` comments."""
    first = next((line.lstrip()[:200] for line in lines if line.strip() and not line.startswith("%")), "")
    for pattern, cause in _BY_FIRST_LINE.items():
        if re.match(pattern, first, re.IGNORECASE):
            raise TableError(f"{name}: is {cause}")
