// torch enters a device guard before it dispatches an op, and a build for CPUs has none for CUDA.
#include <c10/core/impl/DeviceGuardImplInterface.h>

using IdleGuard = c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, new IdleGuard());
