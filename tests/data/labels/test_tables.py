import csv
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from salnet.data.datasets.registry import load_dataset
from salnet.data.settings import Columns, DatasetSettings
from salnet.utils.errors import SalnetError

TABLE = "path,label\nim/a.png,good\nim/b.png,NA\nim/c.png,good\n"
EXPECTED = {"a": ["good"], "b": ["NA"], "c": ["good"]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    create_files(root, "im/a.png", "im/b.png", "im/c.png", "im/d.png", "im/d.jpg", "top.png")
    return root


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def load_table(root, text=None, name="labels.csv", **settings):
    if text is not None:
        (root / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return load_dataset(DatasetSettings("table", str(root / name), **settings))


def format_table(header, *rows):
    lines = [f"im/{name}.png,{row}" for name, row in zip("abcd", rows, strict=False)]
    return "\n".join([f"path,{header}", *lines])


def get_labels(dataset, split="train"):
    samples = getattr(dataset, split)
    return {sample.path.stem: [dataset.classes[k] for k in sample.labels] for sample in samples}


def get_normal_stems(dataset):
    return [sample.path.stem for sample in dataset.train if sample.labels == (dataset.background,)]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n"),
        TABLE.replace(",", "\t").replace("\n", "\r"),
        TABLE.replace(",", "   "),
        TABLE.replace(",", ", ").replace("path, label", '"File Name ", CLASS'),
        TABLE.replace("\n", ",\n\n") + ",,\n",
        "Image labels, May\nKind:,labels\n\n" + TABLE,
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("im/", ".\\IM\\").replace("a.png", "A.PNG"),
        TABLE.replace("im/", "C:\\Users\\me\\im\\"),
        TABLE.replace("im/", "/data/local-files/?d=project%5Cim%5C"),
        TABLE.replace(".png", ""),
        TABLE + "./im/a.png,Good\n",
        "id,note;x,labels,image\n1,a;b,good,im/a.png\n2,c;d,NA,im/b.png\n3,e;f,good ,im/c.png",
        format_table("label,note", 'good,"one, two\nthree, four"', 'NA,5" long', "good,"),
    ],
)
def test_load_table_dialects(root, text):
    dataset = load_table(root, text)
    assert get_labels(dataset) == EXPECTED
    assert [sample.path for sample in dataset.train] == [root / f"im/{n}.png" for n in "abc"]


def test_load_table_workbook_and_parquet(root):
    columns = {"path": [f"im/{n}.png" for n in "abc"], "label": ["good", "NA", "good"]}
    columns["group"] = [1.0, None, 1.0]
    pq.write_table(pa.table(columns), root / "t.parquet")
    for name, sheet_names in ("one.xlsx", ["May"]), ("two.xlsx", ["May", "June"]):
        with xlsxwriter.Workbook(root / name) as workbook:
            workbook.add_worksheet("About").write(0, 0, "Notes")
            for index, sheet in enumerate(map(workbook.add_worksheet, sheet_names)):
                for column, (header, cells) in enumerate(columns.items(), 1):
                    sheet.write_column(2, column, [header, *cells[index:]])
    for name in "t.parquet", "one.xlsx":
        dataset = load_table(root, name=name)
        assert get_labels(dataset) == EXPECTED
        assert [sample.group for sample in dataset.train] == ["1", "", "1"]
    with pytest.raises(SalnetError, match=r"dataset\.sheet: About, May, June"):
        load_table(root, name="two.xlsx")
    assert len(load_table(root, name="two.xlsx", sheet="june").train) == 2


def test_load_table_merged_cells(root):
    with xlsxwriter.Workbook(root / "merged.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("B1:D1", "Shift report")
        for column, header in zip("BCD", ["file", "label", "Part ID"], strict=True):
            sheet.merge_range(f"{column}2:{column}3", header)
        sheet.write_column("B4", [f"im/{name}.png" for name in "abcd"])
        sheet.merge_range("C4:C6", "crack")
        sheet.merge_range("D5:D7", "p2")
    dataset = load_table(root, name="merged.xlsx", blank_label="good")
    assert get_labels(dataset) == {"a": ["crack"], "b": ["crack"], "c": ["crack"], "d": ["good"]}
    assert [sample.group for sample in dataset.train] == ["", "p2", "p2", "p2"]


def test_load_table_merged_ods_cells(root):
    with zipfile.ZipFile(root / "merged.ods", "w") as archive:
        archive.writestr("content.xml", '<table:table-cell table:number-rows-spanned="12"/>')
    with pytest.raises(SalnetError, match=r"merged cells.*xlsx"):
        load_table(root, name="merged.ods")


@given(st.permutations([["a", "b c"], ["b c"], ["a"]]), st.sampled_from([",", ";", "\t"]))
def test_load_table_multilabel_forms(root, expected, delimiter):
    forms = [{"tags": [joiner.join(names) for names in expected]} for joiner in (", ", ";", "|")]
    forms.append({"labels": expected})
    for yes, no in (1.0, 0.0), (True, False), ("x", ""):
        flags = {name: [yes if name in row else no for row in expected] for name in ("a", "b c")}
        forms.append(flags | {"width": [640] * 3})
    paths = {"file": [f"im/{name}.png" for name in "abc"]}
    pq.write_table(pa.table(paths | {"labels": expected}), root / "t.parquet")
    datasets = [load_table(root, name="t.parquet")]
    for columns in (paths | form for form in forms):
        text = io.StringIO()
        rows = [columns, *zip(*columns.values(), strict=True)]
        csv.writer(text, delimiter=delimiter).writerows(rows)
        datasets.append(load_table(root, text.getvalue()))
    for dataset in datasets:
        assert get_labels(dataset) == dict(zip("abc", expected, strict=True))


NORMAL_HEADERS = ["good", "Passed", "OK?", "is_ok", "QC pass", "isGood", "no_defect", "defect-free"]
DEFECT_HEADERS = ["is_defective", "NG", "fail", "Rejected", "hasDefect", "not ok", "NOK", "crack"]


@pytest.mark.parametrize("header", NORMAL_HEADERS + DEFECT_HEADERS)
@pytest.mark.parametrize("background", [None, "good"])
def test_load_table_verdict_column(root, header, background):
    expected = ["a", "c"] if header in NORMAL_HEADERS else ["b"]
    for yes, no in ("yes", "no"), ("TRUE", "False"), ("1", "0.0"), ("Y", "n"):
        for label in None, header, [header]:
            text = format_table(header, yes, no, yes, "")
            dataset = load_table(root, text, background=background, columns=Columns(label=label))
            assert get_normal_stems(dataset) == expected
            assert list(get_labels(dataset)) == ["a", "b", "c"]


@pytest.mark.parametrize("header", ["in_spec", "Pass/Fail", "never failed", "Defect No"])
def test_load_table_ambiguous_verdict_column(root, header):
    text = format_table(header, 1, 0)
    with pytest.raises(SalnetError, match=rf"yes in {header} is ambiguous"):
        load_table(root, text, background="good")
    assert get_normal_stems(load_table(root, text, background=header)) == ["a"]
    assert get_normal_stems(load_table(root, text, columns=Columns(label=[header]))) == ["b"]
    as_names = load_table(root, text, columns=Columns(label=header), background=0)
    assert (as_names.classes, get_normal_stems(as_names)) == (["0", "1"], ["b"])


@pytest.mark.parametrize(
    ("header", "rows", "settings", "expected"),
    [
        ("label", ["crack", "", "dent"], {}, ["crack", None, "dent"]),
        ("label", ["crack", ";", "good"], {"background": "good"}, ["crack", None, "good"]),
        ("label", ["crack", "", "dent"], {"blank_label": "good"}, ["crack", "good", "dent"]),
        ("tags", ["a;b", "", "[]"], {}, ["a b", None, ""]),
        ("a,b", ["1,0", "0,", "0,0", ","], {"background": "good"}, ["a", None, "good", None]),
        ("a,b", ["1,", "0,", "0,1"], {"blank_label": "good"}, ["a", "good", "b"]),
        ("a,b", ["x,", ",", ",x"], {}, ["a", None, "b"]),
        ("passed", ["x", ""], {"blank_label": "bad"}, ["good", "bad"]),
        ("NG", ["", "x"], {"blank_label": "good"}, ["good", "NG"]),
        ("ok,dent", ["1,0", "0,1", "0,0"], {}, ["ok", "dent", "defective"]),
        ("ok,dent", ["1,", "0,", ",1"], {"blank_label": "ok"}, ["ok", "defective", "dent"]),
        ("mask,hat", ["1,0", "0,1"], {}, ["mask", "hat"]),
        ("label", ["a b", "a"], {"label_separator": " "}, ["a b", "a"]),
    ],
)
def test_load_table_blanks_and_indicators(root, header, rows, settings, expected):
    dataset = load_table(root, format_table(header, *rows), **settings)
    labels = dict(zip("abcd", expected, strict=False))
    assert get_labels(dataset) == {k: v.split() for k, v in labels.items() if v is not None}
    excluded = dataset.excluded_files.get("image(s) with no label", [])
    assert [path.stem for path in excluded] == [k for k, v in labels.items() if v is None]


def test_load_table_class_names_with_spaces(root, capsys):
    names = ["minor dent", "major dent", "minor crack", "major crack"]
    assert load_table(root, format_table("label", *names)).classes == sorted(names)
    assert "dataset.label_separator" in "".join(capsys.readouterr())
    text = format_table("label", "a b", "a", "b")
    assert load_table(root, text, label_separator=";").classes == ["a", "a b", "b"]


def test_load_table_label_threshold(root):
    text = "im/a.png  1.0      mono\nim/b.png  0.3333   photo\nim/c.png  0.5   poly\n"
    dataset = load_table(root, text, columns=Columns(0, "1"), label_threshold=0.5)
    assert get_labels(dataset) == {"a": ["defective"], "b": ["good"], "c": ["defective"]}
    text = "Bild;Tiefe\nim/a.png;0,25\nim/b.png;2,5\n"
    settings = {"columns": Columns("bild", "Tiefe"), "label_names": ("fine", "deep")}
    dataset = load_table(root, text, label_threshold=1, **settings)
    assert get_labels(dataset) == {"a": ["fine"], "b": ["deep"]}


def test_load_table_predefined_split(root):
    text = format_table("label,Patient ID,Set", "x,P1,Training", "y,p2,valid")
    dataset = load_table(root, text + "\nim/c.png,x,p3,TEST")
    splits = dataset.train, dataset.val, dataset.test
    assert [[sample.group for sample in split] for split in splits] == [["p1"], ["p2"], ["p3"]]
    assert get_labels(load_table(root, text), "test") == {"b": ["y"]}
    assert len(load_table(root, text, columns=Columns(split="none")).train) == 2
    assert load_table(root, text, groups=r"^im/(\w)").train[0].group == "a"
    with pytest.raises(SalnetError, match=r"1 group.*: p1\."):
        load_table(root, text + "\nim/c.png,x,p1,test")


@pytest.mark.parametrize("header", ["case_id", "Patient No.", "SerialNumber", "subject", "Part ID"])
def test_load_table_conventional_group_column(root, header):
    dataset = load_table(root, format_table(f"label,{header},lot", "a,7,1", "b,7,1", "a,8,2"))
    assert [sample.group for sample in dataset.train] == ["7", "7", "8"]


@pytest.mark.parametrize(
    "header", ["lot", "Batch #", "Part No", "Production Lot", "S/N", "wafer_id"]
)
def test_load_table_ambiguous_group_column(root, header):
    text = format_table(f"label,{header}", "a,7", "b,7", "a,8")
    with pytest.raises(SalnetError, match=f"{header}.*dataset.columns.group"):
        load_table(root, text)
    for name, expected in (header, ["7", "7", "8"]), ("none", ["", "", ""]):
        dataset = load_table(root, text, columns=Columns(group=name))
        assert [sample.group for sample in dataset.train] == expected
    assert len(load_table(root, format_table(f"label,{header}", "a,7", "b,8")).train) == 2


@pytest.mark.parametrize(("name", "path"), [("table", "split_csv/1cls.csv"), ("folder", "")])
def test_load_dataset_visa_layout(tmp_path, name, path):
    normal, anomaly = "cap/Data/Images/Normal/0.JPG", "cap/Data/Images/Anomaly/0.JPG"
    mask = "cap/Data/Masks/Anomaly/0.png"
    create_files(tmp_path, normal, anomaly, mask, "split_csv/1cls.csv")
    (tmp_path / "split_csv/1cls.csv").write_text(
        f"object,split,label,image,mask\ncap,train,normal,{normal},\n"
        f"cap,test,anomaly,{anomaly},{mask}\n"
    )
    dataset = load_dataset(DatasetSettings(name, str(tmp_path / path)))
    assert [(sample.path, sample.mask) for sample in dataset.train + dataset.test] == [
        (tmp_path / normal, None),
        (tmp_path / anomaly, (tmp_path / mask,)),
    ]


def test_load_table_lists_every_invalid_row(root):
    text = "Title\n\n" + TABLE + "\nim/x.png,good\nim/a.png,bad\nother/top.png,bad\nim/d,bad\n"
    with pytest.raises(SalnetError) as error:
        load_table(root, text + "top.png,bad,worse\n")
    assert [line.strip() for line in str(error.value).splitlines()[1:6]] == [
        "row 8: there is no file im/x.png",
        "row 9: im/a.png is 'bad' here, but 'good' in row 4",
        "row 10: there is no file other/top.png",
        f"row 11: im/d could be any of {root}/im/d.jpg, {root}/im/d.png",
        "row 12: has more cells than the header. Quote a cell that holds the delimiter",
    ]
    dataset = load_table(root, TABLE + "im/x.png,good", skip_unreadable=True)
    assert (get_labels(dataset), len(dataset.excluded_files["missing file(s)"])) == (EXPECTED, 1)


GOOD = {"background": "good"}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "no rows"),
        (format_table("label", "crack", ""), {}, "are: crack.*blank_label"),
        (format_table("label", "crack", "", "dent"), GOOD, "are: crack, dent.*blank_label"),
        (format_table("label", "OK", "", "dent"), GOOD, "are: OK, dent"),
        (format_table("label", "OK", "", "a"), GOOD | {"blank_label": "good"}, "OK.*not good"),
        (format_table("label", "['OK']", "[]", "dent"), GOOD, "are: OK, dent"),
        (format_table("passed", "x", ""), GOOD, "passed has blank cells"),
        (format_table("passed,checked", "1,1", "0,1"), {}, "row 2: is both passed and checked"),
        (format_table("xray ok,visual ok", "1,1", "0,0"), {}, "xray ok, visual ok is ambiguous"),
        (format_table("label", "a b", "a", "b c"), {}, "'a b'.*dataset.label_separator"),
        (format_table("choice", "a", '"{""choices"": [""a"", ""b""]}"'), {}, "JSON export"),
        (format_table("label", "", '"[{""x"": 1, ""rectanglelabels"": []}]"'), {}, "JSON export"),
        (format_table("label,note", 'a,"', 'b,"', "a,"), {}, "row 2: a stray quote"),
        (format_table("note,label", ",a", '"big,b', 'small",a'), {}, "row 3: a stray quote"),
        (format_table("label,note", "a,", 'b,"open', "a,"), {}, "row 3: a stray quote"),
        ('path,label\na,"' + "im/a.png,good\n" * 10000, {}, "row 2 for a stray quote"),
        (TABLE.encode("utf-16"), {}, "dataset.encoding"),
        ("im/a.png,good", {}, r"0 \(im/a.png\), 1 \(good\).*dataset.columns.path"),
        ("path,label,class\nim/a.png,a,b", {}, "label, class could each"),
        (TABLE, {"columns": Columns(group="part")}, "group=part is not a column"),
        (TABLE.replace("im/", ""), {}, "dataset.images"),
        ("path,label\nC:/good/top.png,a\nC:/bad/top.png,a", {}, "row 3: both C:/bad/top.png and"),
        (TABLE, {"label_threshold": 1}, "row 3: 'NA' is not a number"),
        ("path;label\nim/a.png;0,5", {}, "one number or two labels"),
        ("path;label\nim/a.png;1,234", {"label_threshold": 1}, "decimals or thousands"),
        (format_table("a,b", "1,0", "0,1", "?,1"), {}, r"row 4: a is '\?'"),
        (format_table("label,split", "a,train", "a,3"), {}, "row 3: the split is '3'"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_load_table_invalid_input(root, text, settings, message):
    with pytest.raises(SalnetError, match=message):
        load_table(root, text, **settings)


def test_load_table_explicit_encoding_and_images(root):
    text = TABLE.replace("im/", "").encode("utf-16")
    dataset = load_table(root, text, encoding="utf-16", images=str(root / "im"))
    assert get_labels(dataset) == EXPECTED
