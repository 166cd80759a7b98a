#include "common/handler.h"

namespace ndsparse {

std::map<std::string, std::string> BuildInfo() { return {{"compiler", __VERSION__}}; }

}  // namespace ndsparse
