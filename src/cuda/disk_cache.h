// Compiled kernels, kept between runs.
//
// An entry is written under a private name and published by renaming it, so there is no lock to go
// stale. It holds its whole key and a checksum, so a damaged or colliding file is only a miss. A
// cache that cannot be used finds nothing and stores nothing: it never fails a call.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace tilewise::cuda {

// TILEWISE_CACHE_DIR, else $XDG_CACHE_HOME/tilewise, else ~/.cache/tilewise, else empty.
std::filesystem::path default_cache_root();

class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

class DiskCache {
 public:
  static constexpr std::int64_t kDefaultCapacity = std::int64_t{256} << 20;

  // Keeps its files in a folder under `root` that only this user can write.
  explicit DiskCache(const std::filesystem::path& root, std::int64_t capacity = kDefaultCapacity);

  std::optional<std::string> find(std::string_view key) const;

  // Then evicts the least recently used entries, down to the capacity in bytes.
  void store(std::string_view key, std::string_view value) const;

  const std::filesystem::path& folder() const { return path_; }

  // Why nothing is stored, or empty.
  const std::string& obstacle() const { return obstacle_; }

 private:
  void evict() const;

  std::filesystem::path path_;
  std::int64_t capacity_;
  // Files are reached through this, so the folder that was checked is the one that is used.
  FileDescriptor folder_;
  std::string obstacle_;
};

}  // namespace tilewise::cuda
