"""The CSV writer: one row for each predicted box."""

import csv
from typing import TextIO

from grounding.datasets.formats.csv import BOX_COLUMNS, escape_cell
from grounding.datasets.formats.example import RecordSource, iter_instances


def write_csv(
    file: TextIO, records: RecordSource, class_names: dict[str, str] | None, captioned: bool
) -> None:
    """`class_names` maps each phrase's text to its name. An image with no box gets one row with no name."""
    image_keys = ["width", "height", *(["caption", "support"] if captioned else [])]
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    file.write("\ufeff")  # Without a byte-order mark, Excel decodes the file in the system's code page.
    writer.writerow(["image", *image_keys, *BOX_COLUMNS])
    for file_name, record in records():
        image_cells = [file_name, *(record[key] for key in image_keys)]
        box_rows = [
            [
                class_names[phrase["text"]] if class_names else phrase["text"],
                round(score, 4),
                *(round(coordinate, 2) for coordinate in box),
            ]
            for phrase, box, score, _ in iter_instances(record)
        ]
        for box_cells in box_rows or [[""] * len(BOX_COLUMNS)]:
            writer.writerow(map(escape_cell, [*image_cells, *box_cells]))
