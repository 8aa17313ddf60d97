// Code objects. HIP compiles its copy and fill kernels to a real ELF file, of which only the symbols are used here.
#include <elf.h>

#include <map>
#include <span>
#include <vector>

#include "standin.h"

namespace {
// HSA names a kernel by its descriptor, a symbol that ends like this.
constexpr std::string_view DESCRIPTOR = ".kd";

struct Symbol {
  std::string name;
  std::vector<char> storage;  // its address is the symbol's own
  bool is_kernel() const { return name.ends_with(DESCRIPTOR); }
  uint64_t address() const { return reinterpret_cast<uint64_t>(storage.data()); }
};
using Executable = std::map<std::string, Symbol>;

std::mutex names_mutex;
auto& kernel_names = *new std::map<uint64_t, std::string>;

Executable& executable_of(hsa_executable_t handle) { return *reinterpret_cast<Executable*>(handle.handle); }

template <class T>
std::span<const T> table_at(const char* file, size_t offset, size_t entries) {
  return {reinterpret_cast<const T*>(file + offset), entries};
}
}  // namespace

std::string kernel_name(uint64_t kernel_object) {
  Lock lock(names_mutex);
  return kernel_names.at(kernel_object);
}

hsa_status_t hsa_code_object_reader_create_from_memory(const void* file, size_t, hsa_code_object_reader_t* out) {
  return answer(out, hsa_code_object_reader_t{reinterpret_cast<uint64_t>(file)});
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t, hsa_default_float_rounding_mode_t, const char*,
                                       hsa_executable_t* out) {
  return answer(out, hsa_executable_t{reinterpret_cast<uint64_t>(new Executable)});
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t executable, hsa_agent_t,
                                                   hsa_code_object_reader_t reader, const char*,
                                                   hsa_loaded_code_object_t*) {
  const char* file = reinterpret_cast<const char*>(reader.handle);
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(file);
  const auto sections = table_at<Elf64_Shdr>(file, header.e_shoff, header.e_shnum);
  Lock lock(names_mutex);
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_DYNSYM) continue;
    const char* names = file + sections[section.sh_link].sh_offset;
    for (const Elf64_Sym& entry : table_at<Elf64_Sym>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym))) {
      const std::string name = names + entry.st_name;
      const Symbol& symbol = executable_of(executable)[name] = {name, std::vector<char>(entry.st_size)};
      if (symbol.is_kernel()) kernel_names[symbol.address()] = name.substr(0, name.size() - DESCRIPTOR.size());
    }
  }
  return OK;
}

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t handle, const char* name, const hsa_agent_t*,
                                               hsa_executable_symbol_t* out) {
  Executable& executable = executable_of(handle);
  auto found = executable.find(name);
  if (found == executable.end()) return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
  return answer(out, hsa_executable_symbol_t{reinterpret_cast<uint64_t>(&found->second)});
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t handle, hsa_executable_symbol_info_t attribute,
                                            void* out) {
  const Symbol& symbol = *reinterpret_cast<const Symbol*>(handle.handle);
  switch (attribute) {
    case HSA_EXECUTABLE_SYMBOL_INFO_TYPE:
      return answer(out, symbol.is_kernel() ? HSA_SYMBOL_KIND_KERNEL : HSA_SYMBOL_KIND_VARIABLE);
    case HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT:
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS: return answer(out, symbol.address());
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE: return answer<uint32_t>(out, symbol.storage.size());
    default: return answer(out, false);  // whether the kernel's stack grows
  }
}

// HIP looks this way only for constructors and destructors, which its own kernels lack.
hsa_status_t hsa_executable_iterate_symbols(hsa_executable_t,
                                            hsa_status_t (*)(hsa_executable_t, hsa_executable_symbol_t, void*), void*) {
  return OK;
}

hsa_status_t hsa_executable_freeze(hsa_executable_t, const char*) { return OK; }
hsa_status_t hsa_executable_destroy(hsa_executable_t) { return OK; }
hsa_status_t hsa_code_object_reader_destroy(hsa_code_object_reader_t) { return OK; }
