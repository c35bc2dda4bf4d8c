import pytest
from hypothesis import given
from hypothesis import strategies as st

from thalweg.core.units import format_bytes, parse_bytes, parse_seconds


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), (" 1.5 Min", 90), ("2 hours", 7200)])
def test_a_duration_is_read_in_any_unit_and_spelling(text, seconds):
    assert parse_seconds("every", text) == seconds


@given(st.integers(1, 10**14))
def test_a_formatted_size_reads_back(count):
    assert parse_bytes("size", format_bytes(count)) == pytest.approx(count, rel=0.005)


@given(st.text() | st.from_regex(r"[-\d.]{0,4} ?(s|min|ms|GB|)", fullmatch=True))
def test_any_text_is_a_positive_duration_or_a_clear_error(text):
    try:
        outcome = parse_seconds("every", text) > 0
    except ValueError as error:
        outcome = repr(text) in str(error)
    assert outcome
