"""Small stages for pipelines, and the result that plain ONNX Runtime gives for them."""

import onnxruntime as ort

from tests.models import floats, model, open_session


def dense(inputs, outputs, seed=0):
    """Each output is a dense layer over the sum of the inputs. Names are separated by spaces."""
    inputs, outputs = inputs.split(), outputs.split()
    declared = [", ".join(f"float[n, 4] {name}" for name in names) for names in (inputs, outputs)]
    layers = " ".join(f"m_{name} = MatMul(total, w_{name}) {name} = Tanh(m_{name})" for name in outputs)
    weights = {f"w_{name}": floats(4, 4, seed=100 * seed + index) / 2 for index, name in enumerate(outputs)}
    return model(f"({declared[0]}) => ({declared[1]}) {{ total = Sum({', '.join(inputs)}) {layers} }}", **weights)


def line(count):
    return [dense(f"x{index}", f"x{index + 1}", index) for index in range(count)]


DIAMOND = [dense("x0", "a"), dense("a", "left", 1), dense("a", "right", 2), dense("left right", "y", 3)]


def sessions(sources, device, **keywords):
    return [open_session(source, device, **keywords) for source in sources]


def chained(sources):
    """A function from a feed, and the names to return, to the values of running each model in turn."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    steps = [ort.InferenceSession(source, options, ["CPUExecutionProvider"]) for source in sources]

    def run(feed, *names):
        values = dict(feed)
        for step in steps:
            results = step.run(None, {spec.name: values[spec.name] for spec in step.get_inputs()})
            values.update(zip([spec.name for spec in step.get_outputs()], results, strict=True))
        return {name: values[name] for name in names}

    return run


def feeds(count, rows=2):
    return [{"x0": floats(rows, 4, seed=seed)} for seed in range(count)]
