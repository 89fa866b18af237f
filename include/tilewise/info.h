// What runs on this machine, and why.
#pragma once

#include <string>
#include <vector>

namespace tilewise {

// Such as "0.1.0".
const char* version();

struct Fact {
  std::string topic;  // Such as "Driver".
  std::string text;   // What was found; or what is wrong, and how to mend it.
};

// The CPU, the driver, each GPU, the run-time compiler and the kernel cache, worded for people.
// Starts CUDA if there is a driver. What is missing is reported, not thrown.
std::vector<Fact> describe_system();

}  // namespace tilewise
