"""Lists of identities for `--exclude` and `--names`."""

import pytest

from faceverify.datasets.identities.labels import read_identity_labels
from faceverify.datasets.training_sets.formats import open_dataset
from faceverify.errors import InputError
from faceverify.preparation.exclusion import Exclusion
from faceverify.storage.text_rows import format_table
from support.image_datasets import write_text

LABELS = ["Zoë_Ball", "Robert Downey Jr", "Kay, Alan", "Ada_King", "Zoe_Kay", "King, Bo"]


def find_excluded_labels(tmp_path, labels, text, name_table=None):
    for label in labels:
        write_text(tmp_path / "source" / label / "1.jpg", "")
    exclusion = Exclusion.read([write_text(tmp_path / "exclude.txt", text)])
    names_path = name_table and write_text(tmp_path / "names.txt", name_table)
    overlaps = exclusion.find_listed_identities(open_dataset(tmp_path / "source"), names_path)
    return {overlap.person for overlap in overlaps}


@pytest.mark.parametrize(
    "text",
    [
        "Ball, Zoe\nDowney, Robert, Jr.\nKay, Alan\n",
        "Experiment 1\nBALL,Zoë\nDowney Jr., Robert\nAlan Kay\n",
        'name,note\n"Ball, Zoe",\n"Downey, Robert Jr",actor\n"Kay, Alan",\n',
        "id;surname;given name\n1;Ball;Zoe\n2;Downey Jr;Robert\n3;Kay;Alan\n",
        "id,first,last,role\n11,Zoe,Ball,host\n25,Robert,Downey Jr,actor\n31,Alan,Kay,\n",
        "Ball, Zoe\t3\nDowney Jr, Robert\t1\nKay, Alan (scientist)\t2\n",
        "1) Ball, Zoe\n2) Downey Jr, Robert\n3) Kay, Alan\n",
        "Zoe Ball # in LFW\nRobert Downey Jr - actor\nAlan Kay: twice\n",
        "Ball, Zoe; Downey Jr, Robert; Kay, Alan\n",
        "image1,image2,label\nlfw/Zoe_Ball/1.jpg,lfw\\Alan_Kay\\1.jpg,0\nRobert_Downey_Jr_0001.jpg,x.jpg,1\n",
    ],
)
def test_exclusion_accepts_any_name_order(tmp_path, caplog, text):
    assert find_excluded_labels(tmp_path, LABELS, text) == set(LABELS[:3])
    assert not caplog.text


@pytest.mark.parametrize(
    "name_table",
    [
        "007 Zoe Ball\n012 Ada Ball\n",
        "007 Ball, Zoe\n012 Ball, Ada\n",
        'Experiment 1\nlabel,name,note\n7.0,"Ball, Zoe",\n12.0,"Ball, Ada",x\n',
        "name;id\nZoe Ball;7\nAda Ball;12\n",
        "id,surname,first name\n7,Ball,Zoe\n12,Ball,Ada\n",
        ",label,name\n12,7,Zoe Ball\n7,12,Ada Ball\n",
        format_table([(7, "=Zoe\tBall"), (12, "Ada\nBall")]),
    ],
)
def test_name_table_accepts_format_variants(tmp_path, name_table):
    assert find_excluded_labels(tmp_path, ["007", "012"], "Ball, Zoe\n", name_table) == {"007"}


def test_name_table_rejects_thousands_separator(tmp_path):
    with pytest.raises(InputError, match=r"names\.txt:2: the label '1\.900' must be an integer"):
        find_excluded_labels(tmp_path, ["7", "1900"], "Zoe Ball\n", "7;Ada King\n1.900;Zoe Ball\n")


def test_name_table_accepts_unbalanced_quotes(tmp_path):
    name_table = 'm.01\t"5\\""@en\nm.02\t"Zoe Ball"@en\n'
    assert find_excluded_labels(tmp_path, ["m.01", "m.02"], "Zoe Ball\n", name_table) == {"m.02"}


@pytest.mark.parametrize(
    "text", ["50 Cent\nAda King\n", "50 Cent\n", "id,name\n1,Ada King\n2,Alan Kay\n", "images,name\n7,Ada King\n"]
)
def test_label_reader_ignores_numbers_beside_names(tmp_path, text):
    assert read_identity_labels(write_text(tmp_path / "list.txt", text)) == []


@pytest.mark.parametrize(("labels", "text"), [(LABELS, "Grace Hopper\n"), (["1", "2"], "7\n12\n")])
def test_exclusion_warns_of_list_without_match(tmp_path, caplog, labels, text):
    assert find_excluded_labels(tmp_path, labels, text) == set()
    assert "exclude.txt excludes no identity" in caplog.text


def test_exclusion_finds_cfp_names_at_any_depth(tmp_path):
    write_text(tmp_path / "cfp/cfp-dataset/Data/Images/001/frontal/01.jpg", "")
    write_text(tmp_path / "cfp/cfp-dataset/Data/list_name.txt", "Ada King\n")
    write_text(tmp_path / "lfw/Alan_Kay/Alan_Kay_0001.jpg", "")
    assert Exclusion.read([tmp_path]).names.keys() == {"adaking", "alankay", "lfw"}
