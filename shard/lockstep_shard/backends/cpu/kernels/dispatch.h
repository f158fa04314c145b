// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace lockstep {

struct InstructionSet {
  std::string name;
  Kernels (*kernels)(Format);
};

// Fastest first. All give the same bits.
std::vector<InstructionSet> supported_instruction_sets();

}  // namespace lockstep
