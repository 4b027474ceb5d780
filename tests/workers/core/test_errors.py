"""The fields of errors, and how callers add to them."""

import pickle

import pytest

from haloconv_workers.core.errors import DataError, JobError, JobErrors, cause_of, located


def test_the_innermost_location_stays_and_crosses_processes():
    with pytest.raises(DataError) as caught, located("input"), located("input.axes"):
        raise DataError("it is wrong.", "Mend it.")
    assert str(pickle.loads(pickle.dumps(caught.value))) == "input.axes: it is wrong. Mend it."


def test_each_of_several_faults_gets_a_location():
    with pytest.raises(JobErrors) as caught, located("steps"):
        raise JobErrors([JobError("one."), JobError("two.", where="output")])
    changed = caught.value.within("job.yaml").with_remedy("Mend it.")
    assert str(changed) == "job.yaml: steps: one. Mend it.\njob.yaml: output: two. Mend it."


def test_a_cause_has_no_remedy_and_ends_in_a_full_stop():
    assert cause_of(JobError("it is wrong.", "Mend it.", "input")) == "it is wrong."
    assert cause_of(ValueError("it is cut short")) == "it is cut short."
