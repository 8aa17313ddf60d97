// The rest of what HIP imports. Each gets its name from the linker, so that it need not repeat HSA's signature.
#include "standin.h"

#define UNSUPPORTED(name)              \
  void refuse_##name() __asm__(#name); \
  void refuse_##name() { unsupported(#name); }

UNSUPPORTED(hsa_amd_image_create)
UNSUPPORTED(hsa_amd_interop_map_buffer)
UNSUPPORTED(hsa_amd_interop_unmap_buffer)
UNSUPPORTED(hsa_amd_ipc_memory_attach)
UNSUPPORTED(hsa_amd_ipc_memory_create)
UNSUPPORTED(hsa_amd_ipc_memory_detach)
UNSUPPORTED(hsa_amd_queue_cu_set_mask)
UNSUPPORTED(hsa_amd_signal_value_pointer)
UNSUPPORTED(hsa_amd_svm_attributes_get)
UNSUPPORTED(hsa_amd_svm_attributes_set)
UNSUPPORTED(hsa_amd_svm_prefetch_async)
UNSUPPORTED(hsa_amd_vmem_address_free)
UNSUPPORTED(hsa_amd_vmem_address_reserve)
UNSUPPORTED(hsa_amd_vmem_export_shareable_handle)
UNSUPPORTED(hsa_amd_vmem_get_access)
UNSUPPORTED(hsa_amd_vmem_handle_create)
UNSUPPORTED(hsa_amd_vmem_handle_release)
UNSUPPORTED(hsa_amd_vmem_import_shareable_handle)
UNSUPPORTED(hsa_amd_vmem_map)
UNSUPPORTED(hsa_amd_vmem_set_access)
UNSUPPORTED(hsa_amd_vmem_unmap)
UNSUPPORTED(hsa_executable_agent_global_variable_define)
UNSUPPORTED(hsa_ext_image_create)
UNSUPPORTED(hsa_ext_image_create_with_layout)
UNSUPPORTED(hsa_ext_image_data_get_info)
UNSUPPORTED(hsa_ext_image_destroy)
UNSUPPORTED(hsa_ext_image_export)
UNSUPPORTED(hsa_ext_image_import)
UNSUPPORTED(hsa_ext_sampler_create)
UNSUPPORTED(hsa_ext_sampler_destroy)
