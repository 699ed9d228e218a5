"""The `dataset.*` settings."""

from salnet.utils.settings import Count, Settings


class Columns(Settings, frozen=True):
    """A table's columns, by name or index. None detects a column by name; "none" disables it.

    Args:
        path: the image file.
        label: the image's classes; or a list of indicator (0/1) columns, one for each class.
        group: the part or patient.
        split: train, val or test.
        mask: the mask file.
    """

    path: str | int | None = None
    label: str | int | list[str | int] | None = None
    group: str | int | None = None
    split: str | int | None = None
    mask: str | int | None = None


class DatasetSettings(Settings, frozen=True):
    """The `dataset.*` keys.

    Args:
        name: a module of `salnet.data.datasets`.
        root: the directory or table. For a public data set, None is $SALNET_DATA/<name>.
        splits: the number of random splits to average over.
        train_per_class: training images in each class. None is about three quarters.
        test_per_class: test images in each class. None is the remainder.
        task: the PPMI task.
        skip_unreadable: exclude missing and corrupt files, and list them in metrics.json.
        background: the normal class. None is the class with a conventional name, if any.
        masks: a directory of <class>/<image stem>.png, for any subset of the images.
        roi: an image of the region of interest. Black and transparent pixels are ignored.
        groups: a regular expression, whose first capture in a file's path names its group.
            "none" treats every image as its own part.
        corrections: a CSV file of `path` and `label`, which replaces those images' labels.
        columns: a table's columns, where their names are not recognized.
        images: the base directory of a table's paths. None is the table's directory.
        encoding: the encoding of a text table.
        sheet: the name of a workbook's sheet.
        blank_label: the class that a blank cell denotes. None excludes the image.
        label_separator: the delimiter between labels in one cell. None is any of , ; and |.
        label_threshold: divides numeric labels into two classes: below it, and the rest.
        label_names: the names of those two classes, and of a pass/fail column's.
    """

    name: str
    root: str | None = None
    splits: Count = 1
    train_per_class: Count | None = None
    test_per_class: Count | None = None
    task: str | None = None
    skip_unreadable: bool = False
    background: str | int | None = None
    masks: str | None = None
    roi: str | None = None
    groups: str | None = None
    corrections: str | None = None
    columns: Columns = Columns()
    images: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | int | None = None
    blank_label: str | int | None = None
    label_separator: str | None = None
    label_threshold: float | None = None
    label_names: tuple[str, str] = ("good", "defective")
