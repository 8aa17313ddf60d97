from headrace.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
