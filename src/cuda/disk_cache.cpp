#include "cuda/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <tuple>
#include <vector>

#include "cuda/environment.h"

namespace tilewise::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".kernel";
constexpr std::size_t kHashDigits = 16;

// FNV-1a, in hexadecimal. It guards against accidents; ownership guards against other users.
std::string hash(std::string_view bytes) {
  std::uint64_t state = 0xcbf29ce484222325;
  for (const char byte : bytes) state = (state ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  std::string digits(kHashDigits, '0');
  for (char& digit : digits) {
    digit = "0123456789abcdef"[state >> 60];
    state <<= 4;
  }
  return digits;
}

std::string file_name(std::string_view key) { return hash(key).append(kExtension); }

// A file is the checksum of the rest, then this heading, then the value.
std::string heading(std::string_view key) {
  return '\n' + std::to_string(key.size()) + '\n' + std::string(key);
}

bool is_private(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

// Calls `transfer`, which is read or write, until it has moved all the bytes.
template <class Transfer, class Byte>
bool transfer_all(Transfer transfer, const FileDescriptor& file, Byte* bytes, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t moved = transfer(file.get(), bytes + done, size - done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

struct StoredFile {
  timespec used;
  std::int64_t bytes;
  std::string name;
};

// With what killed writers left behind.
std::vector<StoredFile> list_files(const FileDescriptor& folder) {
  std::vector<StoredFile> files;
  dirent** entries = nullptr;
  const int count = scandirat(folder.get(), ".", &entries, nullptr, nullptr);
  for (int i = 0; i < count; ++i) {
    const std::string name = entries[i]->d_name;
    std::free(entries[i]);
    struct stat status{};
    if (name.find(kExtension) == kHashDigits &&
        fstatat(folder.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0) {
      files.push_back({status.st_mtim, status.st_size, name});
    }
  }
  std::free(static_cast<void*>(entries));
  return files;
}

}  // namespace

fs::path default_cache_root() {
  if (fs::path chosen = environment("TILEWISE_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path xdg = environment("XDG_CACHE_HOME"); xdg.is_absolute())
    return xdg / "tilewise";
  if (const fs::path home = environment("HOME"); home.is_absolute())
    return home / ".cache/tilewise";
  return {};
}

DiskCache::DiskCache(const fs::path& root, std::int64_t capacity) : capacity_(capacity) {
  if (root.empty()) {
    obstacle_ = "neither TILEWISE_CACHE_DIR nor HOME is set";
    return;
  }
  path_ = root / ("kernels-" + std::to_string(geteuid()));
  std::error_code error;
  fs::create_directories(root, error);
  if (mkdir(path_.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    obstacle_ = error ? error.message() : std::generic_category().message(errno);
    return;
  }
  FileDescriptor folder(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat status{};
  if (!folder || fstat(folder.get(), &status) != 0) {
    obstacle_ = std::generic_category().message(errno);
  } else if (!is_private(status)) {
    obstacle_ = "another user could write there";
  } else {
    if (faccessat(folder.get(), ".", W_OK, AT_EACCESS) != 0) obstacle_ = "it is read-only";
    folder_ = std::move(folder);
  }
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (!folder_) return std::nullopt;
  const FileDescriptor file(openat(folder_.get(), file_name(key).c_str(),
                                   O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) || !is_private(status) ||
      status.st_size < std::int64_t{kHashDigits} || status.st_size > capacity_) {
    return std::nullopt;
  }
  std::string bytes(status.st_size, '\0');
  if (!transfer_all(read, file, bytes.data(), bytes.size())) return std::nullopt;

  const std::string_view body = std::string_view(bytes).substr(kHashDigits);
  const std::string expected = heading(key);
  if (!bytes.starts_with(hash(body)) || !body.starts_with(expected)) return std::nullopt;
  futimens(file.get(), nullptr);  // Marks it as used.
  return std::string(body.substr(expected.size()));
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (!folder_) return;
  const std::string body = heading(key).append(value);
  const std::string bytes = hash(body) + body;
  const std::string name = file_name(key);
  // Process ids repeat across the containers and machines that share a home.
  const std::string draft = name + '.' + std::to_string(std::random_device{}());
  {
    const FileDescriptor file(openat(folder_.get(), draft.c_str(),
                                     O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (!file) return;
    if (!transfer_all(write, file, bytes.data(), bytes.size()) ||
        renameat(folder_.get(), draft.c_str(), folder_.get(), name.c_str()) != 0) {
      unlinkat(folder_.get(), draft.c_str(), 0);
    }
  }
  evict();
}

void DiskCache::evict() const {
  std::vector<StoredFile> files = list_files(folder_);
  std::ranges::sort(files, [](const StoredFile& a, const StoredFile& b) {
    return std::tie(a.used.tv_sec, a.used.tv_nsec) > std::tie(b.used.tv_sec, b.used.tv_nsec);
  });
  std::int64_t total = 0;
  for (const StoredFile& file : files) {
    total += file.bytes;
    if (total > capacity_) unlinkat(folder_.get(), file.name.c_str(), 0);
  }
}

}  // namespace tilewise::cuda
