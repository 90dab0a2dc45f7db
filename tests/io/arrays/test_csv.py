from pathlib import Path

import numpy as np
import pytest

import speckle_runner as sr
from speckle_runner.io.arrays.csv import read_signal


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("1.5\n2\n30.25\n", None),
        ("\ufeffpower\r\n1.5\r\n2\r\n30.25\r\n\r\n", None),
        ("power\n1,5\n2\n30,25", None),
        ('"1,5"\n"2"\n"30,25"', None),
        ("t;Power\n0;1,5\n1;2\n2;30,25\n", "power"),
        ("sep=;\nt;power\n0;1,5\n1;2\n2;30,25\n", 2),
        ("# a comment\nt, power\n0, 1.5\n1, 2\n2, 3.025e1\n", "power"),
        ("t,power\ns,W\n0,１．５\n1,2\n2,30.25\n", "power"),
        ("power,note\n1.5,\n2,\n30.25,wet; windy\n", None),
        ("Channel 2\n1.5\n2\n30.25\n", None),
        ("Run 12, a title\n\nPower (532 nm)\n1.5\n2\n30.25\n", None),
        ("rate,100\nt,power\n0,1.5\n1,2\n2,30.25\n", "power"),
        ("t,2024\n0,1.5\n1,2\n2,30.25\n", 2024),
        (",0\n0,1.5\n1,2\n2,30.25\n", 2),
        ("power\r\r\n1.5\r\r\n2\r\r\n30.25\r\r\n", None),
        ("when\tpower\n09:00\t1.5\n09:01\t2\n09:02\t30.25\n", None),
    ],
)
def test_csv_dialects_give_the_same_signal(text, column):
    Path("s.csv").write_bytes(text.encode())
    assert read_signal(Path("s.csv"), column).tolist() == [1.5, 2, 30.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no numbers"),
        ("1,5\n2,5\n", "decimal comma"),
        ("a,b\n1.5,2\n2,3\n", "task.column"),
        ("power\n#DIV/0!\n2\n", "line 2"),
        ("1.5\nabc\n2\n", "line 2"),
        ('power\n987\n"1,234"\n"1,050"\n', "line 3.*thousands"),
        ("power\n987\n1,234\n1,050\n", "line 3.*thousands"),
        ("power\n987\n1.234\n", "line 3.*task.decimal"),
        ('power\n"1,234"\n"2,050"\n', "task.decimal"),
        ('1.5\n"2,25"\n', "line 2.*decimal mark"),
        ("when,power\n09:00,987\n09:01,1,234\n", "line 3 has more cells"),
        ("when,power\n09:00,1\n09:01,2\nTotal,3\n", "line 4.*total"),
        ("when,power\n09:00,1\n09:01,2\n09:02,2\n,1.67\n", "line 5.*total"),
        ("site,power\na,1\nb,2\nMean:,1.5\n", "line 4.*total"),
        ("1.5\n" * 9 + "\n13.5\n", "line 11.*total"),
        *((f"{cell}\n980\n1021.5\n", "line 1") for cell in ("~990", "99O", "about 990", "-")),
        ("Received power\n\n2.5\n3\n", "line 2 is empty"),
        ('Weekly report\n""\n2.5\n3\n', "line 2 is empty"),
        ("power\noverload\n2\n3\n", "line 2: 'overload'"),
        ("a,~990\nb,980\nc,1021.5\n", "line 1"),
        ("0\n" + "1.5\n2.5\n" * 5, "line 1.*header"),
    ],
)
def test_ambiguous_csv_is_rejected(text, message):
    Path("s.csv").write_text(text)
    with pytest.raises(sr.InputError, match=message):
        read_signal(Path("s.csv"))


@pytest.mark.parametrize("text", ["power\n\n2\n#N/A\n3\n", "NaN\n2\n\n3", '""\n2\n""\n3'])
def test_missing_values_keep_their_index(text):
    Path("s.csv").write_text(text)
    np.testing.assert_array_equal(read_signal(Path("s.csv")), [np.nan, 2, np.nan, 3])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('987\n"1,234"\n', {"decimal": "point"}, [987, 1234]),
        ('987\n"1,234"\n', {"decimal": "comma"}, [987, 1.234]),
        ('"1,200.5"\n3\n', {}, [1200.5, 3]),
        ("a;b\nx;1.200,5\ny;1.300\n", {}, [1200.5, 1300]),
        ("a;b\nx;1,200\ny;1,300\n", {}, [1.2, 1.3]),
        ("0   1.5\n1   2\n", {"separator": "space", "column": 2}, [1.5, 2]),
        ("1,5\n2,5\n", {"separator": "semicolon", "decimal": "comma"}, [1.5, 2.5]),
    ],
)
def test_separators_and_decimal_marks_are_parsed(text, options, expected):
    Path("s.csv").write_text(text)
    assert read_signal(Path("s.csv"), **options).tolist() == expected


def test_csv_settings_are_passed_to_the_reader(run_cli, rng):
    Path("s.csv").write_text("".join(f'"{n:,}"\n' for n in rng.integers(900, 1100, 60)))
    result = run_cli("task=signal input=s.csv task.decimal=point task.separator=;")
    assert result.load_array("s").mean() == pytest.approx(1000, rel=0.03)
