#include "cuda/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "temporary_folder.h"

namespace tilewise::cuda {
namespace {

namespace fs = std::filesystem;

constexpr uid_t kNobody = 65534;

template <class Body>
pid_t start_child(const Body& succeeds) {
  const pid_t child = fork();
  if (child == 0) _exit(succeeds() ? 0 : 1);
  return child;
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

// Writes past `bytes` fail, as on a full disk, after raising SIGXFSZ.
void limit_file_size(rlim_t bytes, void (*on_signal)(int)) {
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, on_signal);
}

class Cache : public testing::Test {
 protected:
  TemporaryFolder root;
  DiskCache cache{root.path()};
  std::string value = std::string("\0\n\xff", 3) + std::string(1000, 'v');
};

TEST_F(Cache, ReturnsWhatAnotherInstanceStored) {
  EXPECT_EQ(cache.find("key"), std::nullopt);
  DiskCache(root.path()).store("key", value);
  EXPECT_EQ(cache.find("key"), value);
  EXPECT_EQ(cache.find("other key"), std::nullopt);
  EXPECT_EQ(cache.obstacle(), "");
}

TEST_F(Cache, MissesEveryTruncationAndEveryGarbledByte) {
  cache.store("key", "a short value");
  const fs::path file = root.files().at(0);
  const auto size = static_cast<std::streamoff>(fs::file_size(file));
  for (std::streamoff place = 0; place < size; ++place) {
    fs::resize_file(file, place);
    ASSERT_EQ(cache.find("key"), std::nullopt) << "cut at " << place;
    cache.store("key", "a short value");
    std::fstream(file).seekp(place).put('\x01');
    ASSERT_EQ(cache.find("key"), std::nullopt) << "garbled at " << place;
    cache.store("key", "a short value");
    ASSERT_EQ(cache.find("key"), "a short value");
  }
}

TEST_F(Cache, MissesAnEntryOfAnotherKeyUnderItsName) {
  cache.store("key", value);
  const fs::path file = root.files().at(0);
  fs::remove(file);
  cache.store("key2", value);
  fs::rename(root.files().at(0), file);
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST_F(Cache, ServesEightProcessesThatStartCold) {
  const std::string large(1 << 18, 'x');
  std::vector<pid_t> children(8);
  for (pid_t& child : children) {
    child = start_child([&] {
      const DiskCache shared(root.path() / "not/yet/there");
      for (int round = 0; round < 10; ++round) {
        shared.store("key", large);
        if (shared.find("key") != large) return false;
      }
      return true;
    });
  }
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  EXPECT_EQ(root.files().size(), 1);
}

TEST_F(Cache, SurvivesAKillInMidWrite) {
  const int status = status_of(start_child([&] {
    limit_file_size(100, [](int) { std::raise(SIGKILL); });
    cache.store("key", value);
    return true;
  }));
  ASSERT_TRUE(WIFSIGNALED(status));
  ASSERT_EQ(root.files().size(), 1);
  EXPECT_EQ(cache.find("key"), std::nullopt);

  fs::last_write_time(root.files()[0], fs::file_time_type::clock::now() - std::chrono::hours(1));
  DiskCache(root.path(), /*capacity=*/1100).store("key", value);
  EXPECT_EQ(cache.find("key"), value);
  EXPECT_EQ(root.files().size(), 1) << "what the killed writer left is evicted in its turn";
}

TEST_F(Cache, LeavesNothingOnAFullDisk) {
  const pid_t child = start_child([&] {
    limit_file_size(100, SIG_IGN);
    cache.store("key", value);
    return !cache.find("key");
  });
  EXPECT_EQ(status_of(child), 0);
  EXPECT_TRUE(root.files().empty());
}

TEST_F(Cache, DoesNothingInAReadOnlyHome) {
  const TemporaryFolder home;
  fs::permissions(home.path(), static_cast<fs::perms>(0555));
  const pid_t child = start_child([&] {
    if (geteuid() == 0 && setuid(kNobody) != 0) return false;  // Root may write anywhere.
    const DiskCache unusable(home.path() / ".cache/tilewise");
    unusable.store("key", value);
    return !unusable.find("key") && unusable.obstacle() == "Permission denied";
  });
  EXPECT_EQ(status_of(child), 0);
}

TEST_F(Cache, IsPrivateWhateverTheUmask) {
  const mode_t before = umask(0);
  const DiskCache fresh(root.path() / "fresh");
  fresh.store("key", value);
  umask(before);
  EXPECT_EQ(fs::status(fresh.folder()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(root.files().at(0)).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Cache, LoadsNothingThatOthersCouldHaveWritten) {
  cache.store("key", value);
  for (const fs::path& path : {root.files().at(0), cache.folder()}) {
    for (const fs::perms opening : {fs::perms::group_write, fs::perms::others_write}) {
      fs::permissions(path, opening, fs::perm_options::add);
      EXPECT_EQ(DiskCache(root.path()).find("key"), std::nullopt) << path;
      fs::permissions(path, opening, fs::perm_options::remove);
      EXPECT_EQ(DiskCache(root.path()).find("key"), value);
    }
  }
}

TEST_F(Cache, LoadsNothingThatAnotherUserOwns) {
  cache.store("key", value);
  if (chown(root.files().at(0).c_str(), kNobody, kNobody) != 0) GTEST_SKIP() << "needs root";
  EXPECT_EQ(cache.find("key"), std::nullopt);
  ASSERT_EQ(chown(cache.folder().c_str(), kNobody, kNobody), 0);
  EXPECT_EQ(DiskCache(root.path()).obstacle(), "another user could write there");
}

TEST_F(Cache, NeitherFollowsLinksNorWaitsOnPipes) {
  cache.store("key", value);
  const fs::path file = root.files().at(0);
  fs::rename(file, root.path() / "elsewhere");
  fs::create_symlink(root.path() / "elsewhere", file);
  EXPECT_EQ(cache.find("key"), std::nullopt);
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST_F(Cache, EvictsTheLeastRecentlyUsedAndOnlyItsOwnFiles) {
  const DiskCache small(root.path(), /*capacity=*/2500);
  std::ofstream(small.folder() / "notes.txt") << std::string(5000, 'n');
  small.store("used", value);
  small.store("unused", value);
  for (const fs::path& file : root.files()) {
    fs::last_write_time(file, fs::file_time_type::clock::now() - std::chrono::hours(1));
  }
  EXPECT_EQ(small.find("used"), value);
  small.store("new", value);
  EXPECT_EQ(small.find("unused"), std::nullopt);
  EXPECT_EQ(small.find("used"), value);
  EXPECT_EQ(small.find("new"), value);
  EXPECT_TRUE(fs::exists(small.folder() / "notes.txt"));
}

TEST(CacheRoot, FollowsTheEnvironment) {
  const pid_t child = start_child([] {
    clearenv();
    bool right = default_cache_root().empty() && !DiskCache({}).find("key");
    setenv("HOME", "/home", 1);
    setenv("XDG_CACHE_HOME", "relative", 1);
    right &= default_cache_root() == "/home/.cache/tilewise";
    setenv("XDG_CACHE_HOME", "/xdg", 1);
    right &= default_cache_root() == "/xdg/tilewise";
    setenv("TILEWISE_CACHE_DIR", "/chosen", 1);
    return right && default_cache_root() == "/chosen";
  });
  EXPECT_EQ(status_of(child), 0);
}

}  // namespace
}  // namespace tilewise::cuda
