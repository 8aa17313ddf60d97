import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "headrace.device._staging",
            ["src/headrace/device/_staging.c"],
            include_dirs=[numpy.get_include()],
            optional=True,  # without a compiler, NumPy does the staging
        )
    ]
)
