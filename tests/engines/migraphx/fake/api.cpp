// A test library with the signatures of MIGraphX's C API, and with its traps.
//
// The "gpu" target runs on a HIP stream, as a kernel of the HSA stand-in, whose device memory is host-readable.
// The "ref" target runs at once. Compiling this file with `-include migraphx/migraphx.h` checks the signatures.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <iostream>
#include <memory>

#include "mistakes.hpp"

#ifndef MIGRAPHX_GUARD_C_API_MIGRAPHX_H
enum migraphx_status { migraphx_status_success = 0, migraphx_status_unknown_error = 4 };
enum migraphx_shape_datatype_t : int {};
#endif

extern "C" {
extern const int fake_version;  // of the libmigraphx.so.N that this is linked to
std::atomic<int> fake_live_programs;
}

namespace {

// The switches and the log are files in a folder, since compiles happen in other processes.
std::string state(const std::string& name) {
    const char* folder = getenv("FAKE_MIGRAPHX_STATE");
    return std::string(folder ? folder : "/nonexistent") + "/" + name;
}

bool is_set(const std::string& name) { return access(state(name).c_str(), F_OK) == 0; }

void note(const std::string& line) {
    std::ofstream(state("log"), std::ios::app) << line + " process=" + std::to_string(getpid()) + "\n";
}

template <class... Arguments>
void hip(const std::string& name, Arguments... arguments) {
    static void* runtime = dlopen("libamdhip64.so.6", RTLD_NOW | RTLD_NOLOAD);
    require(runtime, "The HIP runtime is not loaded");
    auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(runtime, name.c_str()));
    require(function(arguments...) == 0, name + " failed");
}

template <class Work>
migraphx_status status_of(Work work) {
    try {
        work();
        return migraphx_status_success;
    } catch (const std::exception& error) {
        std::cerr << "Error: " << error.what() << std::endl;
        return migraphx_status_unknown_error;
    }
}

struct Compiled {
    bool on_gpu = false;
    Precision precision;
};

}  // namespace

struct migraphx_target { std::string name; };
struct migraphx_file_options {};
struct migraphx_onnx_options { std::map<std::string, Sizes> shapes; std::string folder; };
struct migraphx_compile_options { bool offload_copy = true, fast_math = true, exhaustive = false; };
struct migraphx_argument { Shape shape; char* buffer; };
struct migraphx_arguments { std::vector<migraphx_argument> items; std::deque<std::string> owned; };
struct migraphx_shapes { std::vector<Shape> items; };
struct migraphx_program_parameters { std::map<std::string, migraphx_argument> items; };
struct migraphx_program_parameter_shapes { std::map<std::string, Shape> items; };

struct migraphx_program {
    struct Kernel {
        const migraphx_program* program;
        std::vector<char*> memory;
        char* trigger;
    };
    static constexpr size_t most_kernels = 4096;
    Graph graph;
    Compiled compiled;
    std::vector<char*> scratch;  // one area, so runs of one program must not overlap
    std::map<std::vector<char*>, Kernel> kernels;
    char* triggers = nullptr;
    void *own_stream = nullptr, *event = nullptr;

    migraphx_program() { fake_live_programs++; }
    ~migraphx_program() {
        scratch.push_back(triggers);
        for (char* block : scratch)
            if (block) hip("hipFree", block);
        if (own_stream) hip("hipStreamDestroy", own_stream), hip("hipEventDestroy", event);
        fake_live_programs--;
    }

    void name_parameters() {
        std::vector<bool> is_read(graph.values.size());
        for (const Value& value : graph.values)
            if (value.left >= 0) is_read[value.left] = is_read[value.middle] = is_read[value.right] = true;
        for (size_t i = 0, count = graph.outputs.size(); i < count; i++) {
            is_read[graph.outputs[i]] = true;
            Value& owner = graph.values[graph.values[graph.outputs[i]].owner];
            int number = is_set("renumbers_outputs") ? count - 1 - i : i;
            if (compiled.on_gpu && owner.op < Identity)
                snprintf(owner.parameter, 64, number < 10 ? "main:#output_%d" : "main:#output_:%05d", number);
        }
        for (size_t i = 0; i < is_read.size(); i++)
            if (!is_read[i]) *graph.values[i].parameter = 0;
    }

    // On whichever device is current.
    void finalize(const std::string& deed) {
        int device = -1;
        if (compiled.on_gpu) {
            hip("hipGetDevice", &device);
            hip("hipMalloc", &triggers, most_kernels);
            for (const Value& value : graph.values) {
                char*& block = scratch.emplace_back();
                if (*value.parameter || (value.op >= Identity && value.op != Constant)) continue;
                hip("hipMalloc", &block, bytes(value.shape) + 1);
                if (value.op == Constant) std::memcpy(block, &graph.constants[value.constant_at], bytes(value.shape));
            }
            if (fake_version < 2016000) {
                hip("hipStreamCreateWithFlags", &own_stream, 1);
                hip("hipEventCreateWithFlags", &event, 2);
            }
        }
        note(deed + " device=" + std::to_string(device));
    }

    void enqueue(const std::vector<char*>& memory, void* stream) {
        void (*work)(Kernel*) = [](Kernel* kernel) {
            kernel->program->graph.evaluate(kernel->memory, kernel->program->compiled.precision);
        };
        static auto define = reinterpret_cast<void (*)(char*, decltype(work), Kernel*)>(
            dlsym(RTLD_DEFAULT, "standin_define_kernel"));
        require(kernels.size() < most_kernels, "Too many sets of arguments");
        Kernel& kernel = kernels.try_emplace(memory, Kernel{this, memory, triggers + kernels.size()}).first->second;
        define(kernel.trigger, work, &kernel);
        if (own_stream) {
            int capturing = 0;
            hip("hipStreamIsCapturing", stream, &capturing);
            if (capturing) note("unsafe_capture");
            hip("hipEventRecord", event, stream), hip("hipStreamWaitEvent", own_stream, event, 0);
        }
        hip("hipMemsetAsync", kernel.trigger, 0, size_t(1), own_stream ? own_stream : stream);
        if (own_stream) hip("hipEventRecord", event, own_stream), hip("hipStreamWaitEvent", stream, event, 0);
    }

    migraphx_arguments run(const migraphx_program_parameters& given, void* stream) {
        migraphx_arguments results;
        std::vector<char*> memory;
        for (const Value& value : graph.values) {
            if (*value.parameter) {
                const migraphx_argument& argument = given.items.at(value.parameter);
                require(!std::memcmp(&argument.shape.rank, &value.shape.rank, (1 + 2 * most_axes) * sizeof(size_t)),
                        "Incorrect shape");
                memory.push_back(argument.buffer);
            } else if (compiled.on_gpu) {
                memory.push_back(scratch[memory.size()]);
            } else if (value.op == Constant) {
                memory.push_back(&graph.constants[value.constant_at]);
            } else {
                memory.push_back(results.owned.emplace_back(bytes(value.shape), 0).data());
            }
        }
        compiled.on_gpu ? enqueue(memory, stream) : graph.evaluate(memory, compiled.precision);
        for (int output : graph.outputs)
            results.items.push_back({graph.values[output].shape, memory[graph.values[output].owner]});
        return results;
    }
};

namespace {

template <class Items>
void write(std::ostream& file, const Items& items) {
    size_t count = items.size();
    file.write(reinterpret_cast<const char*>(&count), sizeof count);
    file.write(reinterpret_cast<const char*>(items.data()), count * sizeof items[0]);
}

template <class Items>
void read(std::istream& file, Items& items) {
    size_t count = 0;
    file.read(reinterpret_cast<char*>(&count), sizeof count);
    items.resize(count);
    require(bool(file.read(reinterpret_cast<char*>(items.data()), count * sizeof items[0])), "Truncated file");
}

}  // namespace

#define API(name, parameters, ...) \
    extern "C" migraphx_status migraphx_##name parameters { return status_of([&] { __VA_ARGS__; }); }
#define DESTROY(kind) API(kind##_destroy, (migraphx_##kind* object), delete object)
#define CREATE_AND_DESTROY(kind) API(kind##_create, (migraphx_##kind** out), *out = new migraphx_##kind) DESTROY(kind)

CREATE_AND_DESTROY(compile_options)
CREATE_AND_DESTROY(file_options)
CREATE_AND_DESTROY(onnx_options)
CREATE_AND_DESTROY(program_parameters)
DESTROY(argument)
DESTROY(arguments)
DESTROY(program)
DESTROY(program_parameter_shapes)
DESTROY(shapes)
DESTROY(target)

API(target_create, (migraphx_target** out, const char* name), *out = new migraphx_target{name})
API(compile_options_set_offload_copy, (migraphx_compile_options* options, bool on), options->offload_copy = on)
API(compile_options_set_fast_math, (migraphx_compile_options* options, bool on), options->fast_math = on)
API(compile_options_set_exhaustive_tune_flag, (migraphx_compile_options* options, bool on), options->exhaustive = on)
API(onnx_options_set_external_data_path, (migraphx_onnx_options* options, const char* path), options->folder = path)
API(onnx_options_set_input_parameter_shape, (migraphx_onnx_options* options, const char* name, size_t* dims, size_t rank),
    options->shapes[name].assign(dims, dims + rank))

API(get_onnx_operators_size, (size_t* out), require(fake_version >= 2015000, "Too old"); *out = std::size(operators))
API(get_onnx_operator_name_at_index, (char** out, size_t index), *out = const_cast<char*>(operators[index]))

API(parse_onnx_buffer, (migraphx_program** out, const void* data, size_t size, migraphx_onnx_options* options),
    note("parse");
    auto program = std::make_unique<migraphx_program>();
    program->graph.parse({static_cast<const char*>(data), size}, options->shapes, options->folder);
    *out = program.release())

API(quantize_fp16, (migraphx_program* program), program->compiled.precision.kept_bits = ~0u << 13)
API(quantize_bf16, (migraphx_program* program), program->compiled.precision.kept_bits = ~0u << 16)

API(program_compile, (migraphx_program* program, migraphx_target* target, migraphx_compile_options* options),
    require(!options->offload_copy, "With offload_copy, device pointers would be read on the host");
    note("start_compile");
    while (is_set("holds_compiles")) usleep(1000);
    require(!is_set("fails_compiles"), "out of memory");
    if (is_set("crashes_compiles")) std::cerr << "Assertion failed" << std::endl, std::abort();
    program->compiled.on_gpu = target->name == "gpu";
    program->compiled.precision.narrows_int64 = program->compiled.on_gpu && fake_version < 2016000;
    program->name_parameters();
    program->finalize("compile fast_math=" + std::to_string(options->fast_math) +
                      " exhaustive=" + std::to_string(options->exhaustive)))

API(save, (migraphx_program* program, const char* path, migraphx_file_options*),
    std::ofstream file(path);
    write(file, std::vector<Compiled>{program->compiled});
    write(file, program->graph.values), write(file, program->graph.outputs), write(file, program->graph.terms);
    write(file, program->graph.constants);
    require(bool(file), "Error writing file"))

API(load, (migraphx_program** out, const char* path, migraphx_file_options*),
    require(!is_set("fails_one_load") || unlink(state("fails_one_load").c_str()), "hip device synchronization failed");
    std::ifstream file(path);
    auto program = std::make_unique<migraphx_program>();
    std::vector<Compiled> compiled;
    read(file, compiled);
    read(file, program->graph.values), read(file, program->graph.outputs), read(file, program->graph.terms);
    read(file, program->graph.constants);
    program->compiled = compiled.at(0);
    program->finalize("load");
    *out = program.release())

API(program_get_parameter_shapes, (migraphx_program_parameter_shapes** out, migraphx_program* program),
    *out = new migraphx_program_parameter_shapes;
    for (const Value& value : program->graph.values)
        if (*value.parameter) (*out)->items[value.parameter] = value.shape)
API(program_parameter_shapes_size, (size_t* out, migraphx_program_parameter_shapes* shapes), *out = shapes->items.size())
API(program_parameter_shapes_names, (const char** out, migraphx_program_parameter_shapes* shapes),
    for (auto item = shapes->items.rbegin(); item != shapes->items.rend(); item++) *out++ = item->first.c_str())
API(program_parameter_shapes_get, (const Shape** out, migraphx_program_parameter_shapes* shapes, const char* name),
    *out = &shapes->items.at(name))

API(program_get_output_shapes, (migraphx_shapes** out, migraphx_program* program),
    *out = new migraphx_shapes;
    for (int output : program->graph.outputs) (*out)->items.push_back(program->graph.values[output].shape))
API(shapes_size, (size_t* out, migraphx_shapes* shapes), *out = shapes->items.size())
API(shapes_get, (const Shape** out, migraphx_shapes* shapes, size_t index), *out = &shapes->items.at(index))

API(shape_bytes, (size_t* out, const Shape* shape), *out = bytes(*shape))
API(shape_dynamic, (bool* out, const Shape*), *out = false)
API(shape_lengths, (const size_t** out, size_t* rank, const Shape* shape), *out = shape->lengths, *rank = shape->rank)
API(shape_strides, (const size_t** out, size_t* rank, const Shape* shape), *out = shape->strides, *rank = shape->rank)
API(shape_type, (migraphx_shape_datatype_t* out, const Shape* shape),
    const int by_onnx_type[] = {0, 3, 5, 6, 7, 8, 9, 10, 0, 1, 2, 4, 11, 12, 0, 0, 16};
    *out = migraphx_shape_datatype_t(by_onnx_type[shape->onnx_type] + (fake_version >= 2014000)))

API(argument_create, (migraphx_argument** out, const Shape* shape, void* buffer),
    *out = new migraphx_argument{*shape, static_cast<char*>(buffer)})
API(argument_buffer, (char** out, const migraphx_argument* argument), *out = bytes(argument->shape) ? argument->buffer : nullptr)
API(arguments_get, (const migraphx_argument** out, migraphx_arguments* arguments, size_t index),
    *out = &arguments->items.at(index))
API(program_parameters_add, (migraphx_program_parameters* given, const char* name, const migraphx_argument* argument),
    given->items[name] = *argument)

API(program_run_async,
    (migraphx_arguments** out, migraphx_program* program, migraphx_program_parameters* given, void* stream,
     const char* type),
    require(stream && std::string(type) == "ihipStream_t", "Not a stream");
    int device = -1;
    if (program->compiled.on_gpu) hip("hipGetDevice", &device);
    note("run device=" + std::to_string(device));
    *out = new migraphx_arguments(program->run(*given, stream)))
