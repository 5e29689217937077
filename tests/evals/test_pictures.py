import pytest

from sweep.evals.image import last_named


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
