"""Parametrization for trial test cases, which `pytest.mark.parametrize` does not support."""

from functools import partial


def parametrize_method(**cases):
    """Replace an async test method with one method for each of `cases`.

    Each keyword is the suffix of a method's name, and its value is a tuple of arguments.
    """
    return partial(_ParametrizedMethod, cases)


class _ParametrizedMethod:
    def __init__(self, cases, method):
        self._cases = cases
        self._method = method

    def __set_name__(self, test_class, method_name):
        delattr(test_class, method_name)
        for case_name, arguments in self._cases.items():
            setattr(test_class, f"{method_name}__{case_name}", self._bind_arguments(arguments))

    def _bind_arguments(self, arguments):
        async def run_case(test_case):
            await self._method(test_case, *arguments)

        return run_case
