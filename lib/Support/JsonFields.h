// Reads the objects of a user's JSON file, with errors that say where and what.

#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <set>

namespace gpipe {

/// Throws for anything but JSON whose objects have distinct keys.
nlohmann::json parseJson(std::string_view text, const std::string &fileName);

class JsonFields {
public:
  /// `place` starts each message, as in `"lab.json", hosts[0]`. `object` must outlive this.
  JsonFields(const nlohmann::json &object, std::string place);

  /// Null if the field is missing.
  const nlohmann::json *find(const std::string &key);
  std::optional<std::string> text(const std::string &key);
  std::optional<bool> boolean(const std::string &key);
  std::optional<double> number(const std::string &key, double least, double most);
  std::optional<int64_t> integer(const std::string &key, int64_t least, int64_t most);
  std::optional<JsonFields> object(const std::string &key);
  /// The items of a list that is not empty; none if the field is missing.
  std::vector<JsonFields> objects(const std::string &key);

  /// Throws if there is a field that nothing has asked for, since that is usually a misspelling.
  void rejectOthers() const;
  [[noreturn]] void fail(const std::string &problem) const;

private:
  const nlohmann::json *fields;
  std::string place;
  std::set<std::string> known;
};

} // namespace gpipe
