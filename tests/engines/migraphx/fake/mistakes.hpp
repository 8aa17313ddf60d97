// The operators that MIGraphX 2.15 gets wrong, with its mistakes, and those that their respellings need.
// Each result is a table of terms, worked out when the node is parsed.
#pragma once
#include <cmath>

#include "graph.hpp"

namespace {

using Numbers = std::vector<int64_t>;

Numbers coordinates(const Sizes& lengths, size_t element) {
    Numbers at(lengths.size());
    for (size_t axis = lengths.size(); axis-- > 0; element /= lengths[axis]) at[axis] = element % lengths[axis];
    return at;
}

// -1 if it lies outside.
int64_t element_at(const Sizes& lengths, const Numbers& at) {
    int64_t element = 0;
    for (size_t axis = 0; axis < lengths.size(); axis++) {
        if (at[axis] < 0 || at[axis] >= int64_t(lengths[axis])) return -1;
        element = element * lengths[axis] + at[axis];
    }
    return element;
}

// One node on its way into a graph.
struct Parser {
    Graph& graph;
    Message& node;
    std::vector<int> inputs;
    Sizes in = lengths_of(graph.values[inputs.at(0)].shape);

    Message attribute(const std::string& name) {
        for (auto& text : node.texts[5])
            if (Message(text).text(1) == name) return Message(text);
        return Message("");
    }

    Numbers integers(const std::string& name, Numbers otherwise) {
        Message found = attribute(name);
        Sizes& given = found.numbers[found.numbers.count(3) ? 3 : 8];
        return given.empty() ? otherwise : Numbers(given.begin(), given.end());
    }

    std::string word(const std::string& name, const std::string& otherwise) {
        Message found = attribute(name);
        return found.texts.count(4) ? found.text(4) : otherwise;
    }

    float number(const std::string& name) { return *reinterpret_cast<const float*>(attribute(name).text(2).data()); }
    bool has(size_t input) { return input < inputs.size() && inputs[input] >= 0; }

    std::vector<double> constant(size_t input) {
        const Value& value = graph.values.at(inputs.at(input));
        require(value.op == Constant, "An input must be constant");
        View view{value.shape, &graph.constants[value.constant_at]};
        std::vector<double> numbers;
        for (size_t i = 0; i < elements(value.shape); i++) numbers.push_back(view[i]);
        return numbers;
    }

    // `terms` adds those of the element at the given coordinates.
    template <class Terms>
    Value table(Op op, const Sizes& lengths, Terms terms) {
        Value value{op, standard(graph.values[inputs[0]].shape.onnx_type, lengths), inputs[0], inputs[0], inputs[0]};
        value.first_term = graph.terms.size();
        for (target = 0; target < elements(value.shape); target++) terms(coordinates(lengths, target));
        value.last_term = graph.terms.size();
        return value;
    }
    size_t target = 0;
    void term(int64_t source, double weight) { graph.terms.push_back({target, source, weight}); }

    Value pad() {
        Numbers pads = integers("pads", {});
        for (double each : has(1) ? constant(1) : std::vector<double>{}) pads.push_back(each);
        Sizes out = in;
        for (size_t axis = 0; axis < in.size(); axis++) out[axis] += pads.at(axis) + pads.at(axis + in.size());
        double fill = has(2) ? constant(2).at(0) : 0;
        Value value = table(Pad, out, [&](Numbers at) {
            for (size_t axis = 0; axis < in.size(); axis++) at[axis] -= pads[axis];
            element_at(in, at) < 0 ? term(-1, fill) : term(element_at(in, at), 1);
        });
        std::copy(pads.begin(), pads.end(), value.pads);
        return value;
    }

    // With a stride and pads, and no bias, group or dilation.
    Value convolution(bool is_transposed) {
        size_t rank = in.size(), spatial = rank - 2;
        Numbers pads = integers("pads", Numbers(2 * spatial)), strides = integers("strides", Numbers(spatial, 1));
        Numbers extra = integers("output_padding", Numbers(spatial));
        if (Value before = graph.values[inputs[0]]; before.op == Pad && !is_transposed) {
            // Mistakes: the Pad's sizes replace the convolution's own, and its value is lost.
            for (size_t i = 0; i < spatial; i++) pads[i] = before.pads[2 + i], pads[spatial + i] = before.pads[rank + 2 + i];
            in = lengths_of(graph.values[inputs[0] = before.left].shape);
        }
        require(inputs.size() == 2, "A convolution takes no bias");
        Sizes kernel = lengths_of(graph.values[inputs[1]].shape), out{in[0], kernel[is_transposed]};
        for (size_t i = 0; i < spatial; i++) {
            int64_t both = pads[i] + pads[spatial + i];
            out.push_back(is_transposed ? (in[2 + i] - 1) * strides[i] + kernel[2 + i] - both + extra[i]
                                        : (in[2 + i] + both - kernel[2 + i]) / strides[i] + 1);
        }
        std::vector<double> weights = constant(1);
        return table(Conv, out, [&](const Numbers& at) {
            for (size_t tap = 0; tap < weights.size(); tap++) {
                Numbers k = coordinates(kernel, tap), from{at[0], k[!is_transposed]};
                for (size_t i = 0; i < spatial; i++) {
                    int64_t back = at[2 + i] + pads[i] - k[2 + i];
                    bool is_extra = at[2 + i] >= int64_t(out[2 + i]) - extra[i];  // A mistake: it is always zero.
                    if (is_transposed) from.push_back(back % strides[i] || is_extra ? -1 : back / strides[i]);
                    if (!is_transposed) from.push_back(at[2 + i] * strides[i] - pads[i] + k[2 + i]);
                }
                if (k[is_transposed] == at[1] && element_at(in, from) >= 0) term(element_at(in, from), weights[tap]);
            }
        });
    }

    // Linear, along the last axis. A mistake: the default is that of opset 11 in opset 10 too.
    Value resize() {
        double scale = constant(inputs.size() - 1).back(), last = in.back() - 1;
        bool is_centred = word("coordinate_transformation_mode", "half_pixel") == "half_pixel";
        Sizes out = in;
        out.back() *= scale;
        return table(Resize, out, [&](Numbers at) {
            double place = std::clamp(is_centred ? (at.back() + 0.5) / scale - 0.5 : at.back() / scale, 0.0, last);
            at.back() = std::floor(place), term(element_at(in, at), 1 - (place - std::floor(place)));
            at.back() = std::ceil(place), term(element_at(in, at), place - std::floor(place));
        });
    }

    // The terms are those of each divisor. A mistake: before opset 13 they should span the later axes too.
    Value softmax() {
        size_t axis = (integers("axis", {graph.opset < 13 ? 1 : -1})[0] + in.size()) % in.size();
        return table(Softmax, in, [&](Numbers at) {
            for (at[axis] = 0; at[axis] < int64_t(in[axis]); at[axis]++) term(element_at(in, at), 1);
        });
    }

    // A mistake: the attributes of opset 10 count only if both are there.
    Value clip() {
        Value value = table(Clip, in, [&](const Numbers&) { term(target, 1); });
        bool has_both = attribute("min").texts.size() && attribute("max").texts.size();
        value.low = has_both ? number("min") : has(1) ? constant(1).at(0) : -INFINITY;
        value.high = has_both ? number("max") : has(2) ? constant(2).at(0) : INFINITY;
        return value;
    }

    // Over all axes, in order.
    Value slice() {
        std::vector<double> starts = constant(1), ends = constant(2);
        Sizes out = in;
        for (size_t i = 0; i < in.size(); i++)
            out[i] = (ends.at(i) < 0 ? ends[i] + in[i] : std::min<double>(ends[i], in[i])) - starts.at(i);
        return table(Slice, out, [&](Numbers at) {
            for (size_t i = 0; i < in.size(); i++) at[i] += starts[i];
            term(element_at(in, at), 1);
        });
    }

    Value reshape(bool flattens) {
        Sizes out{1, 1};
        if (flattens) {
            for (size_t i = 0, axis = integers("axis", {1})[0]; i < in.size(); i++) out[i >= axis] *= in[i];
        } else {
            std::vector<double> given = constant(1);
            out.assign(given.begin(), given.end());
        }
        return table(Reshape, out, [&](const Numbers&) { term(target, 1); });
    }
};

int Graph::add_tabled(Op op, Message& node, const std::vector<int>& inputs) {
    Parser parser{*this, node, inputs};
    switch (op) {
        case Pad: return add(parser.pad());
        case Conv: case ConvTranspose: return add(parser.convolution(op == ConvTranspose));
        case Resize: return add(parser.resize());
        case Softmax: return add(parser.softmax());
        case Clip: return add(parser.clip());
        case Slice: return add(parser.slice());
        default: return add(parser.reshape(op == Flatten));
    }
}

}  // namespace
