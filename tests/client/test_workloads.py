from hypothesis import given
from hypothesis import strategies as st

from lockstep_client.load.prompts import divisor_to_fit
from lockstep_client.load.target import ServerInfo
from lockstep_client.workloads import WORKLOADS

ETL = WORKLOADS["etl"]


def test_scaling_rounds_down_but_keeps_one_token():
    assert ETL.lengths[0] == (37_051, 475)
    assert ETL.scaled(8).lengths[0] == (4631, 59)
    assert WORKLOADS["prefill"].scaled(8).lengths == [(256, 1)]
    assert ETL.fitted(131_072) == ETL


@given(st.integers(64, 50_000), st.integers(32, 50_000))
def test_a_job_is_scaled_no_more_than_the_limits_need(context, most_input):
    def fits(divisor):
        return all(i <= most_input and i + o <= context for i, o in ETL.scaled(divisor).lengths)

    divisor = divisor_to_fit(ETL, ServerInfo(max_input_tokens=most_input, usable_ids=256), context)
    assert fits(divisor)
    assert divisor == 1 or not fits(divisor - 1)
