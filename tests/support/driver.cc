#include "tests/support/driver.h"

namespace emberkv::testing {

template class Driver<std::int32_t>;

}  // namespace emberkv::testing
