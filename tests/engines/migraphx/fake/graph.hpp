// A small ONNX reader and evaluator. It computes on float32, int64 and bool; other types can only pass through.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

using Sizes = std::vector<size_t>;
constexpr size_t most_axes = 6;

struct migraphx_shape {
    int onnx_type;
    size_t rank, lengths[most_axes], strides[most_axes];
};

namespace {

using Shape = migraphx_shape;
// Those before Gather are elementwise, those from Pad to Flatten are in mistakes.hpp, and those from Identity on compute
// nothing. If is listed, but never parsed. Sin has a mistake that Headrace does not know: it drops the sign.
enum Op { Add, Mul, Div, Relu, Sin, Max, Cast, Where, Less, Equal, And, Gather, MatMul, ReduceSum, ReduceMean,
          Pad, Conv, ConvTranspose, Resize, Softmax, Clip, Slice, Reshape, Flatten,
          Identity, Transpose, Expand, If, ShapeOf, Constant, Input };
const char* const operators[] = {"Add", "Mul", "Div", "Relu", "Sin", "Max", "Cast", "Where", "Less", "Equal", "And",
                                 "Gather", "MatMul", "ReduceSum", "ReduceMean", "Pad", "Conv", "ConvTranspose", "Resize",
                                 "Softmax", "Clip", "Slice", "Reshape", "Flatten", "Identity", "Transpose", "Expand", "If",
                                 "Shape", "Constant"};
constexpr int onnx_int64 = 7, onnx_bool = 9;

void require(bool holds, const std::string& complaint) {
    if (!holds) throw std::runtime_error(complaint);
}

// As in MIGraphX, a scalar has length 1 and stride 0.
Shape standard(int onnx_type, const Sizes& lengths) {
    Shape shape{onnx_type, std::max<size_t>(1, lengths.size()), {1}, {0}};
    for (size_t axis = lengths.size(), stride = 1; axis-- > 0; stride *= lengths[axis]) {
        shape.lengths[axis] = lengths[axis];
        shape.strides[axis] = stride;
    }
    return shape;
}

Sizes lengths_of(const Shape& shape) { return {shape.lengths, shape.lengths + shape.rank}; }

size_t elements(const Shape& shape) {
    size_t count = 1;
    for (size_t length : lengths_of(shape)) count *= length;
    return count;
}

size_t offset(const Shape& shape, size_t element) {
    size_t at = 0;
    for (size_t axis = shape.rank; axis-- > 0; element /= shape.lengths[axis])
        at += element % shape.lengths[axis] * shape.strides[axis];
    return at;
}

size_t bytes(const Shape& shape) {
    const size_t by_onnx_type[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};
    return elements(shape) ? (offset(shape, elements(shape) - 1) + 1) * by_onnx_type[shape.onnx_type] : 0;
}

Shape broadcast(const Shape& shape, const Sizes& lengths) {
    Shape wide = standard(shape.onnx_type, lengths);
    for (size_t back = 1; back <= wide.rank; back++) {
        bool repeats = back > shape.rank || shape.lengths[shape.rank - back] == 1;
        require(repeats || shape.lengths[shape.rank - back] == wide.lengths[wide.rank - back], "Shapes do not match");
        wide.strides[wide.rank - back] = repeats ? 0 : shape.strides[shape.rank - back];
    }
    return wide;
}

Sizes common_lengths(Sizes a, Sizes b) {
    if (a.size() < b.size()) a.swap(b);
    for (size_t back = 1; back <= b.size(); back++)
        if (a[a.size() - back] == 1) a[a.size() - back] = b[b.size() - back];
    return a;
}

// A protobuf message, by field number.
struct Message {
    std::map<int, std::vector<std::string>> texts;
    std::map<int, Sizes> numbers;

    explicit Message(const std::string& data) {
        size_t at = 0;
        auto varint = [&] {
            size_t value = 0;
            for (int shift = 0;; shift += 7) {
                value |= size_t(data.at(at) & 127) << shift;
                if (!(data[at++] & 128)) return value;
            }
        };
        while (at < data.size()) {
            size_t tag = varint(), number = tag % 8 == 5 ? sizeof(float) : varint();
            if (tag % 8 == 0) {
                numbers[tag / 8].push_back(number);
            } else {
                texts[tag / 8].push_back(data.substr(at, number));
                at += number;
            }
        }
    }
    const std::string& text(int field) { return texts[field].at(0); }
    Message part(int field) { return Message(text(field)); }
};

// A tensor's elements, as numbers.
struct View {
    Shape shape;
    char* data;

    template <class Type>
    Type& at(size_t element) const { return reinterpret_cast<Type*>(data)[offset(shape, element)]; }

    double operator[](size_t element) const {
        if (shape.onnx_type == onnx_bool) return at<uint8_t>(element);
        return shape.onnx_type == onnx_int64 ? double(at<int64_t>(element)) : at<float>(element);
    }

    void set(size_t element, double number, uint32_t kept_bits) const {
        if (shape.onnx_type == onnx_bool) {
            at<uint8_t>(element) = number != 0;
        } else if (shape.onnx_type == onnx_int64) {
            at<int64_t>(element) = number;
        } else {
            float single = number;
            uint32_t bits;
            std::memcpy(&bits, &single, 4);
            at<uint32_t>(element) = bits & kept_bits;
        }
    }
};

// Plain data, so that saving is writing its bytes.
struct Value {
    Op op;
    Shape shape;
    int left = -1, right = -1, middle = -1;  // the first input, the last, and the one between
    int owner = -1;  // the value whose memory holds this one
    size_t constant_at = 0;
    char parameter[64] = "";
    size_t first_term = 0, last_term = 0;
    int64_t pads[2 * most_axes] = {};
    double low = -INFINITY, high = INFINITY;
};

// An element of a result is a sum of these. With no source, it is the weight itself.
struct Term {
    size_t target;
    int64_t source;
    double weight;
};

// How a compiled program rounds.
struct Precision {
    uint32_t kept_bits = ~0u;
    bool narrows_int64 = false;
};

struct Graph {
    std::vector<Value> values;
    std::vector<int> outputs;
    std::string constants;
    std::vector<Term> terms;
    int opset = 0;

    int add(Value value) {
        if (value.owner < 0) value.owner = values.size();
        values.push_back(value);
        return values.size() - 1;
    }

    int add_constant(Message tensor, const std::string& folder) {
        Value value{Constant, standard(tensor.numbers[2].at(0), tensor.numbers[1])};
        std::string data(bytes(value.shape), 0);
        if (auto& external = tensor.texts[13]; !external.empty()) {  // as MIGraphX, by position and not by key
            std::ifstream file(folder + "/" + Message(external[0]).text(2));
            file.seekg(external.size() > 1 ? std::stoull(Message(external[1]).text(2)) : 0);
            require(bool(file.read(data.data(), data.size())), "Failure reading external data");
        } else {
            data = tensor.texts[9].empty() ? tensor.texts[4].empty() ? "" : tensor.text(4) : tensor.text(9);
        }
        return add_constant(value, data);
    }

    int add_constant(Value value, const std::string& data) {
        value.constant_at = constants.size();
        constants += data + std::string(-data.size() % 8, 0);
        return add(value);
    }

    int add_tabled(Op op, Message& node, const std::vector<int>& inputs);

    // An input that is left out is -1.
    int add_node(Message& node, const std::vector<int>& inputs) {
        const std::string& type = node.text(4);
        auto found = std::find(std::begin(operators), std::end(operators), type);
        require(found != std::end(operators) && type != "If", "Unknown operator: " + type);
        Op op = Op(found - operators);
        if (op == Constant) return add_constant(node.part(5).part(5), "");
        if (op >= Pad && op <= Flatten) return add_tabled(op, node, inputs);
        int left = inputs.at(0), middle = inputs[inputs.size() / 2], right = inputs.back();
        Shape a = values[left].shape, b = values[right].shape;
        if (op == ShapeOf)
            return add_constant({Constant, standard(onnx_int64, {a.rank})}, {reinterpret_cast<char*>(a.lengths), 8 * a.rank});
        Value value{op, a, left, right, middle};
        if (value.op >= Identity) value.owner = values[left].owner;
        if (value.op == Transpose) {
            std::reverse(value.shape.lengths, value.shape.lengths + a.rank);
            std::reverse(value.shape.strides, value.shape.strides + a.rank);
        } else if (value.op == Expand) {
            auto* lengths = reinterpret_cast<const size_t*>(&constants[values[right].constant_at]);
            value.shape = broadcast(a, {lengths, lengths + elements(b)});
        } else if (value.op == MatMul) {
            require(a.rank == 2 && b.rank == 2 && a.lengths[1] == b.lengths[0], "Shapes do not match");
            value.shape = standard(a.onnx_type, {a.lengths[0], b.lengths[1]});
        } else if (value.op == Gather) {
            require(a.rank == 1, "Gather takes only a vector");
            value.shape = standard(a.onnx_type, lengths_of(b));
        } else if (value.op == ReduceSum || value.op == ReduceMean) {
            require(left == right, "A reduction takes no axes");
            value.shape = standard(a.onnx_type, {});
        } else if (value.op != Identity) {
            Sizes lengths = common_lengths(common_lengths(lengths_of(a), lengths_of(b)), lengths_of(values[middle].shape));
            for (int input : {left, middle, right}) broadcast(values[input].shape, lengths);
            int onnx_type = value.op == Cast ? node.part(5).numbers[3].at(0) : value.op >= Less ? onnx_bool : b.onnx_type;
            value.shape = standard(onnx_type, lengths);
        }
        return add(value);
    }

    void parse(const std::string& model, const std::map<std::string, Sizes>& shapes, const std::string& folder) {
        Message graph = Message(model).part(7);
        std::map<std::string, int> named{{"", -1}};
        opset = Message(model).part(8).numbers[2].at(0);
        for (auto& tensor : graph.texts[5]) named[Message(tensor).text(8)] = add_constant(Message(tensor), folder);
        for (auto& text : graph.texts[11]) {
            Message input(text);
            std::string name = input.text(1);
            if (named.count(name)) continue;  // an input with a default becomes a constant
            int type = input.part(2).part(1).numbers[1].at(0);
            Value value{Input, standard(type, shapes.count(name) ? shapes.at(name) : Sizes{})};
            name.copy(value.parameter, sizeof value.parameter - 1);
            named[name] = add(value);
        }
        for (auto& text : graph.texts[1]) {
            Message node(text);
            std::vector<int> inputs;
            for (auto& name : node.texts[1]) inputs.push_back(named.at(name));
            named[node.text(2)] = add_node(node, inputs);
        }
        for (auto& output : graph.texts[12]) outputs.push_back(named.at(Message(output).text(1)));
    }

    // Sums add to what an output parameter holds, as a reduction with atomics does.
    void evaluate(const std::vector<char*>& memory, Precision precision) const {
        for (const Value& value : values) {
            if (value.op >= Identity) continue;
            auto view = [&](int input) {
                const Shape& shape = values[input].shape;
                return View{value.op < Gather ? broadcast(shape, lengths_of(value.shape)) : shape, memory[values[input].owner]};
            };
            View a = view(value.left), middle = view(value.middle), b = view(value.right), out{value.shape, memory[value.owner]};
            if (!*value.parameter) std::memset(out.data, 0, bytes(value.shape));
            if (std::any_of(value.pads, value.pads + 2 * most_axes, [](int64_t pad) { return pad < 0; })) std::abort();
            std::vector<double> sums(elements(value.shape));
            for (size_t i = value.first_term; i < value.last_term; i++) {
                double source = terms[i].source < 0 ? 1 : a[terms[i].source];
                sums[terms[i].target] += terms[i].weight * (value.op == Softmax ? std::exp(source) : source);
            }
            for (size_t i = 0, count = elements(value.shape); i < count; i++) {
                double result = value.op >= Pad ? std::clamp(sums[i], value.low, value.high) : out[i];
                if (value.op == Softmax) result = std::exp(a[i]) / sums[i];
                if (value.op == Sin) result = std::sin(std::abs(a[i]));
                if (value.op == Max) result = std::max(a[i], b[i]);
                if (value.op == Add) result = a[i] + b[i];
                if (value.op == Mul || value.op == And) result = a[i] * b[i];
                if (value.op == Div) result = a[i] / b[i];
                if (value.op == Relu) result = std::max(0.0, a[i]);
                if (value.op == Cast) result = a[i];
                if (value.op == Where) result = a[i] ? middle[i] : b[i];
                if (value.op == Less) result = a[i] < b[i];
                if (value.op == Equal) result = a[i] == b[i];
                if (value.op == Gather) result = a[b[i]];
                if (value.op == ReduceSum || value.op == ReduceMean)
                    for (size_t k = 0, all = elements(a.shape); k < all; k++) result += a[k] / (value.op == ReduceMean ? all : 1);
                if (value.op == MatMul)
                    for (size_t k = 0, inner = b.shape.lengths[0], columns = b.shape.lengths[1]; k < inner; k++)
                        result += a[i / columns * inner + k] * b[k * columns + i % columns];
                out.set(i, precision.narrows_int64 && value.op != Cast ? float(result) : result, precision.kept_bits);
            }
        }
    }
};

}  // namespace
