"""Tables as people save them: CSV, TSV, .xlsx and Parquet, in and out. Nothing here needs torch."""

from .options import ReadOptions
from .reading import Table, read_table
from .replacing import kind_of, replacing
from .writing import write_table

__all__ = ["ReadOptions", "Table", "kind_of", "read_table", "replacing", "write_table"]
