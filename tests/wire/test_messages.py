import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.wire.messages import Failed, Idle, RankRequest, decode


@given(st.from_type(RankRequest | Idle | Failed))
def test_a_message_is_one_line_and_decodes_to_itself(message):
    assert message.encode().count(b"\n") == 1
    assert decode(message.encode()) == message


@pytest.mark.parametrize(
    "line", [b"GET /", b"[]", b"7", b"{}", b'{"kind": "Message"}', b'{"kind": "Train", "x": 1}']
)
def test_anything_else_is_refused(line):
    with pytest.raises(ValueError):
        decode(line)
