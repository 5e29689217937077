import pytest

from sweep.evals.pictures import last_named, recognise


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        ("In this image we can see a blue color square.", "blue square"),
        ("A **Red** circle on a white square.", "red circle"),
        ("The triangle is green.", "green triangle"),
        ("Not a blue square but a red circle.", "red circle"),
        ("A centred circle.", None),
        ("Red.", None),
    ],
)
def test_a_reply_must_name_a_colour_and_its_shape(reply, named):
    assert last_named(reply) == named


def test_what_is_no_picture_is_not_recognised():
    assert recognise("data:image/png;base64,AAAA") is None
